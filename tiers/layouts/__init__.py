"""Each family's tensor names."""
