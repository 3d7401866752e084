"""Image files, and the patches that a vision tower takes."""
