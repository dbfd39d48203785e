"""A long `verify` that is killed part way, on two ranks."""

import os
import signal

import torch

from lightning_robust import Threat, verify
from lightning_robust.search import journal
from lightning_robust.search.evidence import Evidence
from tests.networks.verification.oracles import relu_network
from tests.ranks import wait_to_leave


def question():
    net = relu_network(0, 2, 8, 8, 3)
    x = torch.rand(3000, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    net[-1].bias.data -= net(x).mean(0).detach()
    return net, x, net(x).argmax(1), Threat("linf", 0.01)


def die_after_the_first_proofs():
    raise_lower = Evidence.raise_lower

    def then_die(evidence, *arguments, **options):
        raise_lower(evidence, *arguments, **options)
        if evidence.proved.any():
            wait_to_leave()
            os.kill(os.getpid(), signal.SIGKILL)

    Evidence.raise_lower = then_die
    journal._LEAST_PAUSE = journal._PAUSE_PER_SECOND_WRITTEN = 0


def run(fate):
    rank = torch.distributed.get_rank()
    if fate == "killed":
        die_after_the_first_proofs()
    verify(*question(), resume="run.pt", progress=False).save(f"verdicts{rank}.pt")
