"""Proofs of a network's margins over a region."""
