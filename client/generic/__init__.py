"""Runs any mixture of experts that mlx-lm has, on weights in the store."""
