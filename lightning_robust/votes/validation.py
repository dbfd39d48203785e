"""Refuse networks for which a bound over independent examples would be false."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_robust.core.seeds import seeded, stream
from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.networks.calling.copies import copy_network, is_state_of_a_network
from lightning_robust.networks.calling.references import reachable
from lightning_robust.networks.graph.precision import ieee
from lightning_robust.networks.graph.tracing import leaves
from lightning_robust.votes.gaussian import GaussianNetwork, Voter

_PROBE_EXAMPLES = 8


def check_network(net: nn.Module, x: Tensor, y: Tensor) -> None:
    """Try a copy of `net`, in eval mode, on the few examples with the highest labels.

    Its logits must be a fixed function of one example, in at least single precision.
    """
    for name, layer in net.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            raise ValueError(
                f"{type(layer).__name__} '{_own_name(name)}' normalises by the batch even in eval "
                "mode, which ties the examples together. Give it track_running_stats=True."
            )
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in net.parameters()):
        raise ValueError(
            "half-precision weights are too coarse for a certificate. Keep them in float32 or "
            "float64; precision='bf16-mixed' does."
        )
    probe = copy_network(net).eval()
    rows = y.topk(min(_PROBE_EXAMPLES, len(y))).indices
    x = x[rows].to(next(net.parameters(), x))
    with torch.no_grad(), ieee(), seeded("probe", device=x.device):
        logits = probe(x.clone())
        check_logits(logits, y[rows].to(x.device))
        for (name, before), after in zip(net.named_buffers(), probe.buffers(), strict=True):
            if not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True):
                raise ValueError(
                    f"the network changes '{_own_name(name)}' in eval mode, so it would learn from "
                    "S outside the KL. Update it only while self.training is true."
                )
        if not _close(logits, probe(x.clone())):
            raise ValueError(
                "the network is random in eval mode. Pass training=self.training to dropout, and "
                "add noise only while self.training is true."
            )
        # The first example in other company, on a copy that has seen nothing yet.
        company = torch.cat([x[:1], 2 * x[1:] + 1])
        if not _close(logits[:1], copy_network(net).eval()(company)[:1]):
            raise ValueError(
                "the network's output for one example depends on the rest of the batch. "
                "Normalise by fixed statistics, not by the batch's."
            )
        alone = probe(x[:1].clone())
        if alone.shape != logits[:1].shape:
            raise ValueError(
                f"for a batch of one, the network returns the shape {tuple(alone.shape)}. "
                "Give squeeze() a dimension, or use flatten(1)."
            )


def check_voters(gaussian: GaussianNetwork, x: Tensor) -> None:
    """Refuse a network whose voters would run on anything that learns, beside their weights."""
    probe = gaussian.clone(trainable=False)
    x = gaussian.prepare(x[:_PROBE_EXAMPLES])
    means = {id(mean): name for name, mean in probe.means().items()}
    own = {id(part) for part in reachable(probe.net)}
    generator = stream("probe")
    with torch.no_grad(), ieee():
        # Twice, and far from the means, so that weights which are cached or missed show.
        for _ in range(2):
            weights = {
                name: mean * (0.5 + torch.rand(mean.shape, generator=generator).to(mean))
                for name, mean in probe.draw(generator).items()
            }
            voter = Voter(probe.logits, weights)
            reads = _Reads()
            with reads:
                logits = voter(x.clone())
            for key in reads.state:
                if key in means:
                    raise _not_a_voter(f"reads '{means[key]}' from a place that we cannot replace")
                if key not in own:
                    raise _not_a_voter("reads the weights of a module outside it, such as a global")
            plain = Voter(gaussian.logits, weights).standalone().eval()
            if not _close(plain(x.clone()), logits):
                raise _not_a_voter("gives other logits than a copy that holds the same weights")


class _Reads(TorchFunctionMode):
    """Notes the parameters and buffers that torch's functions are given."""

    def __init__(self) -> None:
        super().__init__()
        self.state: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (value for value in leaves((args, kwargs)) if isinstance(value, Tensor))
        self.state |= {id(tensor): tensor for tensor in tensors if is_state_of_a_network(tensor)}
        return func(*args, **kwargs or {})


def _not_a_voter(finding: str) -> ValueError:
    return ValueError(
        f"a voter must run on its drawn weights alone, but the network's forward {finding}. "
        "Read each weight from its layer at every call, as in self.fc.weight, and cache none."
    )


def _own_name(name: str) -> str:
    """Without the prefix that `Logits` adds."""
    return name.removeprefix("net.")


def _close(a: Tensor, b: Tensor) -> bool:
    # The median, since a masked class may have a huge logit.
    scale = a.nan_to_num(0, 0, 0).abs().median().item()
    return torch.allclose(a, b, rtol=1e-4, atol=1e-4 * scale + 1e-6, equal_nan=True)
