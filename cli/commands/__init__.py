"""A module for each command, with its flags. The work is imported late, so `--help` is quick."""
