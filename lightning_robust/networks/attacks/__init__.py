"""Attacks on networks, and the one place that enforces the threat."""
