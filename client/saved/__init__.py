"""Saved state: KV caches and recurrent states that outlive their request."""
