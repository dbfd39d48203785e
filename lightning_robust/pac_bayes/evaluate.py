"""A vote's risks on the test set."""

import torch
from pytorch_lightning.loggers import Logger
from torch import Tensor

from lightning_robust.core.checks import check_count
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.core.ranks import Ranks
from lightning_robust.core.seeds import stream
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.margin import MarginAttack
from lightning_robust.networks.calling.checks import check_logits
from lightning_robust.pac_bayes.certify import checked_setting, ranks_agree
from lightning_robust.pac_bayes.datamodule import PacBayesDataModule, read_test_set
from lightning_robust.pac_bayes.posterior import PosteriorModule
from lightning_robust.pac_bayes.preconditions import check_within
from lightning_robust.results.vote_risks import VoteRisks
from lightning_robust.threat import Threat
from lightning_robust.tracking.status import best_effort
from lightning_robust.tracking.threats import log_under
from lightning_robust.votes.claim import Sharing
from lightning_robust.votes.perturbations import Perturbations, chunk_size, in_units, resolve_attack
from lightning_robust.votes.vote_risks import PROOF_CHUNKS, ErrorCounter


def evaluate_vote(
    posterior: PosteriorModule,
    data: PacBayesDataModule,
    attack: Attack | None = None,
    *,
    threat: Threat | None = None,
    white_box: Attack | None = None,
    n: int = 50,
    max_examples: int | None = None,
    seed: int = 0,
    logger: Logger | None = None,
    progress: bool = True,
    across_ranks: bool = True,
) -> VoteRisks:
    """Estimate the risks of `posterior(x)` on the test set, to show beside a certificate.

    Examples that intervals prove have no error to find, so only the others are attacked.

    Args:
        posterior: The vote.
        data: The split that it was trained with, and the test set.
        attack: The attack on the prior, as in `certify`.
        threat: As in `certify`.
        white_box: The attack on the vote itself. The default is that of `AttackCallback`.
        n: The number of perturbations for each example.
        max_examples: Use a random part of the test set, of at most this size.
        seed: The certificate's seed, so that the same network is attacked.
        logger: A Lightning logger for the figures.
        progress: Show a progress bar.
        across_ranks: In a DDP job, share the work. Every rank must then make this call.
    """
    attack, threat = checked_setting(posterior, data, attack, threat)
    normalized = posterior.prior.normalized
    white_box = in_units(white_box or MarginAttack(threat, seed=seed), normalized)
    resolve_attack(white_box, threat, normalized)
    x, y = read_test_set(data)
    check_within(x, threat, normalized)
    ids = torch.randperm(len(y), generator=stream("test", data.seed))
    if max_examples is not None:
        ids = ids[: check_count("max_examples", max_examples)]
    vote = posterior.drawn_vote()
    check_logits(vote(x[y.argmax()][None]), y.max()[None].to(posterior.device))
    counter = ErrorCounter(vote, Perturbations(posterior.prior, attack, n, seed), white_box)

    def counts(rows: Tensor) -> Tensor:
        return counter(x[ids[rows]].to(vote.like), y[ids[rows]].to(posterior.device), ids[rows])

    size = PROOF_CHUNKS * chunk_size(x)
    shared = ranks_agree(posterior, (fingerprint(x, y, ids), threat, n, seed), across_ranks)
    totals = Sharing(progress, Ranks(shared)).total(counts, len(ids), size, "Testing")
    clean, averaged, broken, *by_n = (totals / len(ids)).tolist()
    risks = VoteRisks(
        threat=threat,
        examples=len(ids),
        voters=posterior.hparams["vote_size"],
        clean=clean,
        averaged=averaged,
        averaged_max_by_n=tuple(by_n),
        white_box=broken,
    )
    if logger:
        figures = {"accuracy": 1 - clean, "astuteness_upper": 1 - broken}
        figures |= {"averaged_risk": averaged, "averaged_max_risk": risks.averaged_max}
        with best_effort("the test risks"):
            log_under(logger, threat, {f"test/{name}": value for name, value in figures.items()})
    return risks
