"""From a prompt's ids to a stream of pieces."""
