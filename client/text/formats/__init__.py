"""One chat format for each family: its prompts, and how its replies are read."""
