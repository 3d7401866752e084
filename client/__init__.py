"""The store client, and inference in MLX."""
