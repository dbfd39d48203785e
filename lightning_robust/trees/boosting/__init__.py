"""Boosting on the worst case, after Andriushchenko and Hein (2019), with histograms."""
