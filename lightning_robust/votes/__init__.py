"""Gaussian weights, the votes that they make, and their certificates."""
