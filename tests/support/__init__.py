"""What the tests run against: tiny checkpoints, stock mlx-lm and a local hub."""
