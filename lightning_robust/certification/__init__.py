"""Voters and tensors in, a certificate out."""
