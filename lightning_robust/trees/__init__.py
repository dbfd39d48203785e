"""Exact search over tree ensembles."""
