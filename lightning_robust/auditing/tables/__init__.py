"""A user's table, read from its file."""
