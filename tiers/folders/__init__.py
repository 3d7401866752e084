"""Weights in the user's own folders, which are read in place."""
