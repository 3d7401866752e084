"""Connections between hosts' daemons, and reading a model over one."""
