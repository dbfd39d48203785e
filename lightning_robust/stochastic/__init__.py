"""Gaussian weights and votes."""
