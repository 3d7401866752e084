"""Checks the records of installed models, and brings them back from their copies."""
