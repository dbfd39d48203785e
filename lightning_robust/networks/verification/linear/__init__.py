"""CROWN: linear bounds, substituted backwards through the network."""
