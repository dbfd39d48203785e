"""Robust losses and their schedules, as pure functions."""
