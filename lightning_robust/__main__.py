"""`python -m lightning_robust` is the command `lightning-robust`."""

import sys

from lightning_robust.cli import main

if __name__ == "__main__":
    sys.exit(main())
