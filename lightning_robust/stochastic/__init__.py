"""Gaussian weights, votes and intervals."""
