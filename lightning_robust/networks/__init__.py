"""Calling, attacking, proving and training a network."""
