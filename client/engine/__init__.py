"""A loaded model: its memory plan, and passes through its layers."""
