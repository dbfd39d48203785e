"""CROWN: linear bounds, substituted backwards through the network.

Tensors here have one row for each value of a layer, and the examples or bounds side by side.
"""
