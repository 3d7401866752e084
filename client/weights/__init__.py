"""A model's matrices as its layers use them, on the host or on a GPU."""
