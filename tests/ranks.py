"""Runs a function on two DDP ranks, which meet in a file and so need no port of their own.

The ranks leave without shutting Python down, as those of `multiprocessing` do. Gloo's threads
outlive a collective, and abort the process if they drop its tensors during the shutdown.
`destroy_process_group` ends those threads only if nothing else still holds the group.
"""

import importlib
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from torch import distributed

RANKS = 2


def on_two_ranks(job, *arguments: str) -> list[int]:
    """Each rank's exit code. `job` is a function at the top of its module."""
    command = [sys.executable, "-uc", f"from {__name__} import be_a_rank; be_a_rank()"]
    command += [job.__module__, job.__name__, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        shared = {"PYTHONPATH": str(Path(__file__).parents[1]), "RANKS_STORE": f"{folder}/store"}
        # With LOCAL_RANK set, Lightning starts no processes itself.
        ranks = [
            subprocess.Popen(command, env=os.environ | shared | {"LOCAL_RANK": str(rank)})
            for rank in range(RANKS)
        ]
        try:
            return [rank.wait(600) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()


def be_a_rank():
    module, name, *arguments = sys.argv[1:]
    job = getattr(importlib.import_module(module), name)
    rank = int(os.environ["LOCAL_RANK"])
    distributed.init_process_group("gloo", store=_store(), rank=rank, world_size=RANKS)
    job(*arguments)
    wait_to_leave()
    os._exit(0)


def wait_to_leave():
    """A barrier outside gloo, where a rank that leaves first can break the other's connection."""
    _store().set(f"done {distributed.get_rank()}", "")
    _store().wait([f"done {rank}" for rank in range(RANKS)])


@cache
def _store():
    return distributed.FileStore(os.environ["RANKS_STORE"], RANKS)
