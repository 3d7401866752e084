"""Store-backed modules that stand in for those of mlx-lm."""
