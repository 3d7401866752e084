"""The memory tier: shared memory that the daemon writes and clients map."""
