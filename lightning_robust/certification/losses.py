"""The margins that a risk is judged by, for one network or for a stack of drawn ones."""

import warnings

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from lightning_robust.networks.margins import margins_of
from lightning_robust.stochastic.gaussian import Weights
from lightning_robust.threat import Threat
from lightning_robust.verification.intervals import IntervalNetwork


class Margins:
    """A network's margins at given points or, given a threat, proved over the ball around them."""

    def __init__(self, net: nn.Module, threat: Threat | None = None) -> None:
        self._net, self._threat = net, threat
        self._intervals = None if threat is None else IntervalNetwork(net)
        self._vectorized = True

    def __call__(
        self, weights: Weights, x: Tensor, y: Tensor, threat: Threat | None = None
    ) -> Tensor:
        """(N, C), with `weights` in place of the network's own, and `threat` in place of ours."""
        if self._intervals is None:
            # A copy, since a network may work on its input in place.
            return margins_of(functional_call(self._net, weights, (x.clone(),)), y)
        renamed = {f"root.net.{name}": weight for name, weight in weights.items()}
        return functional_call(self._intervals, renamed, (x, y, threat or self._threat))

    def stacked(self, weights: Weights, x: Tensor, y: Tensor) -> Tensor:
        """(K, N, C), for K networks that each have N examples of their own."""
        if self._vectorized:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return vmap(self)(weights, x, y)
            except RuntimeError:  # Recurrent layers and branches on values have no vmap rule.
                self._vectorized = False
        singles = ({name: stack[k] for name, stack in weights.items()} for k in range(len(x)))
        return torch.stack([self(*args) for args in zip(singles, x, y, strict=True)])
