"""What each command does once its flags are parsed, in the module of the same name."""
