"""Exact search for the nearest point that a tree ensemble gets wrong."""
