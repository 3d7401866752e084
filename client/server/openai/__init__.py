"""OpenAI's dialect: its request bodies and its replies."""
