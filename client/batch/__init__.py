"""Answers a file of requests, and goes on where it was stopped."""
