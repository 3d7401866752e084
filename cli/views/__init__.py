"""Turns results into text for a screen."""
