"""Figures. matplotlib itself loads on first use."""
