"""Opens models, and holds those that are open."""
