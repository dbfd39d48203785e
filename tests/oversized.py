"""Calls just past each limit on size, under a cap on memory. Prints each one's error."""

import json
import os
import resource
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from lightning_robust import (
    KNNModule,
    PacBayesDataModule,
    PosteriorModule,
    certify,
    certify_network,
    prune,
    separation,
)
from tests import toys


def virtual(rows, features):
    """A data set that takes no memory until it is copied."""
    return TensorDataset(torch.zeros(1).expand(rows, features), torch.zeros(1).long().expand(rows))


def calls():
    data, threat = toys.split(), toys.THREAT
    posterior = PosteriorModule(toys.new_prior(), data_free=True)
    prune([0, 1], [0, 1], threat)  # Loads Numba, which needs address space of its own.
    line, wide = np.zeros((10**7 + 1, 1)), np.zeros((1_100_000, 10))
    halves = np.arange(len(line)) % 2
    return {
        "examples": lambda: PacBayesDataModule(virtual(10**7 + 1, 1)),
        "bytes": lambda: PacBayesDataModule(virtual(2**16 + 1, 2**15)),
        "held out": lambda: certify_network(toys.network(), virtual(10**8 + 1, 4), threat),
        "n": lambda: certify(posterior, data, n=10_001),
        "draws": lambda: certify(posterior, data, draws=10**8 + 1),
        "vote": lambda: PosteriorModule(toys.new_prior(), data_free=True, vote_size=100_001),
        "values": lambda: KNNModule().fit(*virtual(2**15 + 1, 2**15).tensors),
        "tree": lambda: prune(line, halves, threat),
        "pairs": lambda: prune(wide, halves[: len(wide)], threat),
        "separation": lambda: separation(wide, halves[: len(wide)]),
    }


if __name__ == "__main__":
    jobs, errors = calls(), {}
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGE_SIZE") + 2**30,) * 2)
    spent = int(resource.getrusage(resource.RUSAGE_SELF).ru_utime)
    resource.setrlimit(resource.RLIMIT_CPU, (spent + 60,) * 2)
    for name, job in jobs.items():
        try:
            errors[name] = f"accepted: {job()}"
        except ValueError as error:
            errors[name] = str(error)
    print(json.dumps(errors))
