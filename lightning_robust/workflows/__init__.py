"""Whole jobs: they unwrap modules, call the layers below and log."""
