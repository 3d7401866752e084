"""The drive tier: which drives a home has, and the unit files on them."""
