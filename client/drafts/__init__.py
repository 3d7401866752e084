"""Speculative decoding: the sources of draft tokens, and how many to take."""
