"""The hold-out certificate of one fixed model."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytorch_lightning.loggers import Logger
from torch import Tensor

from lightning_robust.bounds import theorems
from lightning_robust.core.checks import check_count, check_seconds
from lightning_robust.core.progress import progress_bar
from lightning_robust.core.ranks import Ranks
from lightning_robust.core.seeds import seeded
from lightning_robust.data.held_out import HeldOut
from lightning_robust.data.streams import Chunk, open_stream
from lightning_robust.networks.pacing import TimeBudget, paced
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.holdout import holdout_certificate
from lightning_robust.results.joining import in_words
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization, plain_normalization
from lightning_robust.tracking.certificates import log_certificate
from lightning_robust.tracking.logger import tracked
from lightning_robust.trainer.batches import Forward, Key
from lightning_robust.workflows.candidate import Candidate


def certify_network(
    net: Any,
    held_out: Any,
    threat: Threat,
    delta: float = 0.05,
    *,
    method: str = "intervals",
    time_budget: float | None = None,
    tried: int = 1,
    groups: Any = None,
    allow_duplicates: bool = False,
    input_key: Key = 0,
    target_key: Key = 1,
    forward: Forward | None = None,
    normalized: Normalization | None = None,
    outputs: str | None = None,
    logger: Logger | None = None,
    progress: bool = True,
    across_ranks: bool = True,
) -> Certificate:
    """Bound any model's worst-case risk on new data, by proofs and a Clopper-Pearson interval.

    It has no KL term and no factor 2, so it is often tighter than a PAC-Bayes certificate. The
    data is read in chunks, first to check it and then to prove it, so it need not fit in memory.

    Args:
        net: A deterministic network, one of this package's modules, or a fitted estimator.
        held_out: Examples that played no part in building `net`: a Dataset, a DataLoader, a
            pair (x, y) whose x may be a DataFrame, or a DataFrame that holds the labels too.
        threat: Any threat that the model supports.
        delta: The probability that the bound fails.
        method: A network's verifier: "intervals", "linear" or "branch". Other models bring their
            own proofs.
        time_budget: Seconds for the call. The examples that are left then count as unproved.
        tried: How many models, fixed in advance, you compare on `held_out`.
        groups: One id a row, where rows are related. One random row of each group counts.
        allow_duplicates: Accept equal or nearly equal rows as independent draws.
        input_key: The index or key of the inputs in a batch, or a path such as (0, 0).
        target_key: The same for the labels, or the name of their column.
        forward: `forward(net, x, batch)` returns a network's logits. The default is `net(x)`.
        normalized: (mean, std), if the inputs are normalised and the threat is in raw units.
        outputs: "logits" or "probabilities", for a network whose output could be either.
        logger: A Lightning logger for the figures. MLflow gets the JSON too.
        progress: Show a progress bar.
        across_ranks: In a DDP job, share the work. Every rank must then make this call.
    """
    if not isinstance(threat, Threat):
        raise TypeError(f"threat must be a Threat, such as Threat('linf', 0.1), not {threat!r}.")
    theorems.check_delta(delta)
    priors, budget = check_count("tried", tried), TimeBudget(check_seconds(time_budget))
    verifier, ranks = resolve_verifier(method), Ranks(across_ranks)
    candidate = Candidate(
        net=net,
        input_key=input_key,
        forward=forward,
        normalized=plain_normalization(normalized),
        outputs=outputs,
    )
    model = candidate.model
    search = Search(
        method=verifier if model.takes_verifier else None, progress=progress and ranks.rank == 0
    )
    # Loaders draw from the global generator.
    with tracked(logger), seeded("certify_network"):
        stream = open_stream(held_out, (input_key, target_key), groups, ranks.count > 1)
        sample = HeldOut(candidate.checked(stream, threat))
        if len(set(ranks.gather(sample.fingerprint))) > 1:
            raise ValueError(
                "the ranks hold different examples. Give each the whole Dataset, or a loader with "
                "a DistributedSampler, or pass across_ranks=False."
            )
        priors *= candidate.check_unseen(sample.survey, allow_duplicates)
        sample.survey.check(allow_duplicates=allow_duplicates)
        sharing = Ranks(ranks.count > 1 and ranks.hold_same_model(net))
        counts = sharing.run(_Proofs(candidate, sample, threat, search, budget, sharing).count)
        used = [name for _, names in counts for name in names]
        certificate = holdout_certificate(
            sample.count - sum(proved for proved, _ in counts),
            m=sample.count,
            delta=float(delta),
            priors=priors,
            subject=model.subject,
            alpha=model.alpha,
            verifier=verifier.name if model.takes_verifier else in_words(used),
            grouped=groups is not None,
            risk="worst_case",
            threat=threat,
            data=sample.fingerprint,
        )
        log_certificate(logger, certificate)
    return certificate


@dataclass(frozen=True)
class _Proofs:
    """One rank's part of the second read: every so-manyth row."""

    candidate: Candidate
    sample: HeldOut
    threat: Threat
    search: Search
    budget: TimeBudget
    ranks: Ranks

    def count(self) -> tuple[int, list[str]]:
        """How many of the rows are proved in time, and by which methods."""
        proved, methods, total = 0, dict[str, None](), self.sample.count
        with progress_bar("Verifying", total, self.search.progress) as advance:
            for positions, chunk in self.sample.again():
                if self.budget.is_spent:
                    break
                own = (positions % self.ranks.count == self.ranks.rank).nonzero()[:, 0]
                if len(own):
                    ask = partial(self._ask, chunk.rows(own), positions[own])
                    share = len(chunk) / (total - int(positions[0]))
                    verdicts = paced(ask, len(own), self.search, self.budget, share)
                    proved, methods[verdicts.method] = proved + int(verdicts.proved.sum()), None
                advance(len(chunk))
        return proved, list(methods)

    def _ask(self, chunk: Chunk, positions: Tensor, rows: Tensor, search: Search) -> Verdicts:
        part, search = chunk.rows(rows), replace(search, positions=positions[rows])
        return self.candidate.on(part).proofs(part.x, part.y, self.threat, search)
