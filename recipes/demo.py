"""Certify a vote on scikit-learn's handwritten digits, as `lightning-robust demo` does."""

from _cli import run

from lightning_robust import demo as main

if __name__ == "__main__":
    run(main)
