"""The client's side of the daemon: its connection and its leases."""
