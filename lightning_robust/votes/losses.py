"""The margins that a risk is judged by, for one network or for a stack of drawn ones."""

import warnings

import torch
from torch import Tensor, nn
from torch.func import vmap

from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.calling.modes import eval_mode
from lightning_robust.networks.calling.references import Slots
from lightning_robust.networks.graph.graph import trace, trace_for_proof
from lightning_robust.networks.graph.precision import EPS, proof_like
from lightning_robust.networks.verification.comparison import checked_graph
from lightning_robust.networks.verification.intervals import interval_margins
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.threat.enclosure import Enclosure
from lightning_robust.threat.region import Normalization, Region
from lightning_robust.votes.gaussian import Weights


class Margins:
    """A network's margins at given points or, given a threat, over the region around them."""

    def __init__(
        self, net: nn.Module, threat: Threat | None = None, normalized: Normalization | None = None
    ) -> None:
        if threat is not None:
            require_network_norm(threat)
        self._net = net
        self._slots = Slots(net)
        self._threat = threat
        self._normalized = normalized
        self._vectorized = True

    def proved(self, weights: Weights, x: Tensor, y: Tensor) -> Tensor:
        """(N, C), with `weights` in place of the network's own.

        Over a region they hold in exact arithmetic, for a graph that is shown to be the network.
        """
        with self._slots.holding(weights):
            if self._threat is None:
                # A copy, since a network may work on its input in place.
                return margins_of(self._net(x.clone()), y)
            with eval_mode(self._net), torch.no_grad():
                region = Region(x, self._threat, self._normalized)
                graph, enclosure = checked_graph(self._net, region, y)
                return interval_margins(graph, enclosure, y.to(proof_like(x).device), EPS)

    def stacked(self, weights: Weights, x: Tensor, y: Tensor) -> Tensor:
        """(K, N, C): `proved`, for K networks that each have N examples of their own."""
        singles = ({name: stack[k] for name, stack in weights.items()} for k in range(len(x)))
        if self._vectorized:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    if self._threat is None:
                        return vmap(self.proved)(weights, x, y)
                    return self._side_by_side(weights, x, y, self._threat)
            except RuntimeError:  # Recurrent layers and branches on values have no vmap rule.
                self._vectorized = False
        return torch.stack([self.proved(*args) for args in zip(singles, x, y, strict=True)])

    def _side_by_side(self, weights: Weights, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        like = proof_like(x)

        def one(weights: Weights, x: Tensor, y: Tensor, parts: list[Tensor]) -> Tensor:
            with self._slots.holding(weights):
                return interval_margins(trace(self._net, x, like), Enclosure(*parts), y, EPS)

        with eval_mode(self._net), torch.no_grad():
            # The guards cannot run under vmap, so the stack's first network stands trial for all.
            with self._slots.holding({name: stack[0] for name, stack in weights.items()}):
                precision = trace_for_proof(self._net, x[0], like).precision
            enclosure = Region(x.flatten(0, 1), threat, self._normalized).enclosure(precision)
            parts = [p.to(like).unflatten(0, x.shape[:2]) for p in enclosure if p is not None]
            return vmap(one)(weights, x, y.to(like.device), parts)
