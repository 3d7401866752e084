"""Conversations, which the commands and the page share."""
