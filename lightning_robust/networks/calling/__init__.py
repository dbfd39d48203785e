"""Calling, copying and checking a user's network."""
