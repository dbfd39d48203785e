"""Robustness metrics: each a pure function and a torchmetrics class."""
