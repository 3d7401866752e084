"""Daemons on different hosts: one lends its installed models, and the other borrows them."""
