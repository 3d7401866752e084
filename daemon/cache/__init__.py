"""The memory cache: its budget, slots, leases, reads and prefetch."""
