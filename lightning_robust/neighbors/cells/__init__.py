"""Compiled solvers for the distance to a Euclidean Voronoi cell."""
