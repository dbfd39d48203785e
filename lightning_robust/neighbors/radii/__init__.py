"""Robust radii: proofs for the lower end, and checked witnesses for the upper."""
