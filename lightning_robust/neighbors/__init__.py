"""Non-parametric classifiers: indexes, weight functions, radii and pruning."""
