"""The hold-out certificate of one fixed model."""

from pytorch_lightning.loggers import Logger
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_robust.bounds import theorems
from lightning_robust.certification.chunks import sum_over_chunks
from lightning_robust.certification.holdout import holdout_certificate
from lightning_robust.certification.perturbations import chunk_size
from lightning_robust.certification.validation import check_network
from lightning_robust.checks import check_count
from lightning_robust.data import independence
from lightning_robust.data.fingerprint import fingerprint
from lightning_robust.modules.posterior import PICKED_AMONG
from lightning_robust.modules.stage import StageModule
from lightning_robust.networks.copies import copy_network
from lightning_robust.networks.margins import voter_loss
from lightning_robust.results.certificate import Certificate
from lightning_robust.threat import Threat, check_inputs
from lightning_robust.tracking.certificates import log_certificate
from lightning_robust.tracking.logger import tracked
from lightning_robust.verification.intervals import IntervalNetwork


def certify_network(
    net: nn.Module,
    held_out: Dataset,
    threat: Threat,
    delta: float = 0.05,
    *,
    tried: int = 1,
    allow_duplicates: bool = False,
    logger: Logger | None = None,
    progress: bool = True,
    across_ranks: bool = True,
) -> Certificate:
    """Bound a plain network's worst-case risk, from intervals and a Clopper-Pearson interval.

    It has no KL term and no factor 2, so it is often tighter than a PAC-Bayes certificate.

    Args:
        net: A deterministic network from inputs, in the threat's units, to logits.
        held_out: A Dataset of (x, y) that played no part in building `net`.
        threat: An L∞ or L2 threat.
        delta: The probability that the bound fails.
        tried: How many networks, fixed in advance, you compare on `held_out`.
        allow_duplicates: Accept equal rows in continuous data as independent draws.
        logger: A Lightning logger for the figures. MLflow gets the JSON too.
        progress: Show a progress bar.
        across_ranks: In a DDP job, share the work. Every rank must then make this call.
    """
    theorems.check_delta(delta)
    priors = check_count("tried", tried)
    if any(isinstance(part, StageModule) for part in net.modules()):
        raise TypeError(
            "a prior or posterior was picked on S, which this call cannot count. The certificate "
            "from certify() holds the prior's Clopper-Pearson bound as .baseline."
        )
    priors *= max(getattr(part, PICKED_AMONG, 1) for part in net.modules())
    net = copy_network(net).eval()
    intervals = IntervalNetwork(net)
    x, y = independence.read_sample(held_out, "held_out", allow_duplicates=allow_duplicates)
    check_inputs(x, threat)
    check_network(net, x, y)
    like = next(net.parameters(), x)

    def unproved(rows: Tensor) -> Tensor:
        margins = intervals.margins(x[rows].to(like), y[rows].to(like.device), threat)
        return voter_loss(margins, "hard").sum()

    with tracked(logger):
        errors = sum_over_chunks(
            unproved, len(y), chunk_size(x), "Verifying", progress, across_ranks
        )
        about = {"risk": "worst_case", "threat": threat, "data": fingerprint(x, y)}
        certificate = holdout_certificate(
            round(errors.item()), m=len(y), delta=float(delta), priors=priors, **about
        )
        log_certificate(logger, certificate)
    return certificate
