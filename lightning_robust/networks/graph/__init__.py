"""A network's real forward, recorded as a graph of a few kinds of node."""
