"""Splits, fingerprints and file readers."""
