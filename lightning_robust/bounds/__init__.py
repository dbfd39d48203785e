"""kl, its inverse and the theorems, as pure functions."""
