"""Compiled solvers for the distance to a Euclidean Voronoi cell.

Numba's cache does not notice a change in a function of another file. After editing any file here,
delete this folder's `__pycache__`.
"""
