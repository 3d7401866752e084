"""Router traces: their format, and how they are read and written."""
