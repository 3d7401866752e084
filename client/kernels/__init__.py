"""The back ends that multiply activations by leased weights."""
