"""Pooled inference: the first host runs the model, and every host multiplies by its own units."""
