"""How a checkpoint is cut into units, and where each unit's bytes lie."""
