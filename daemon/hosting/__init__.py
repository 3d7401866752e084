"""Serves this host's models to the daemons of other hosts."""
