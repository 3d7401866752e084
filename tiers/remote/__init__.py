"""The remote tier: a hub repo, read over HTTP."""
