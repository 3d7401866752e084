"""Who gets which bytes when."""
