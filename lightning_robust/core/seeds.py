"""Named random streams, so that no result depends on what ran before it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*parts: int | str) -> int:
    """One seed for each sequence of names and counters."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def stream(*parts: int | str) -> torch.Generator:
    """A CPU generator for this sequence of names and counters."""
    return torch.Generator().manual_seed(derive_seed(*parts))


@contextmanager
def seeded(*parts: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for users' code, such as dropout, and put them back after."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        torch.default_generator.manual_seed(derive_seed(*parts))
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(derive_seed(*parts))
        yield
