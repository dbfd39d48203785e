"""Optimised slopes, and branch and bound over ReLUs."""
