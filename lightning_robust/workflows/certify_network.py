"""The hold-out certificate of one fixed model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning.loggers import Logger
from torch import Tensor

from lightning_robust.bounds import theorems
from lightning_robust.core.checks import check_count, check_seconds
from lightning_robust.core.content import content_fingerprint
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.ranks import Ranks
from lightning_robust.core.seeds import seeded
from lightning_robust.data.held_out import HeldOut
from lightning_robust.data.streams import Chunk, open_stream
from lightning_robust.networks.verification.verifiers import resolve_verifier
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.holdout import holdout_certificate
from lightning_robust.results.verdicts import Verdicts
from lightning_robust.search.model import Search
from lightning_robust.threat import Threat
from lightning_robust.threat.boxes import example_shape, has_own_boxes
from lightning_robust.threat.columns import row_count
from lightning_robust.threat.condition import in_common
from lightning_robust.threat.question import Wanted, check_wanted
from lightning_robust.threat.region import Normalization, plain_normalization
from lightning_robust.threat.specification import Specification
from lightning_robust.tracking.certificates import log_certificate
from lightning_robust.tracking.logger import tracked
from lightning_robust.trainer.batches import Forward, Key
from lightning_robust.workflows.candidate import Candidate
from lightning_robust.workflows.proof_count import ProofCounter, Prove
from lightning_robust.workflows.resume import open_journal


def certify_network(
    net: Any,
    held_out: Any,
    threat: Threat,
    delta: float = 0.05,
    *,
    specification: Wanted | None = None,
    method: str = "linear",
    time_budget: float | None = None,
    resume: str | Path | None = None,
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
            pair (x, y) whose x may be sparse or a pandas or polars frame, or a frame that holds
            the labels too.
        threat: Any threat that the model supports.
        delta: The probability that the bound fails.
        specification: What must hold, if not that the label is kept: `NeverClass` or
            `OutputRange`, or a function of the targets that treats each row alone, such as
            `lambda y: OutputRange(y - 5, y + 5)`. A pair `(x, specification)` says the same.
        method: A network's verifier: "intervals", "linear" or "branch". Other models bring their
            own proofs.
        time_budget: Seconds for the whole call, beyond the read that checks the data. The
            examples that are left then count as unproved.
        resume: A file that keeps the proofs as they are made. A later call with the same model,
            examples and threat goes on from it, by any method, at no cost to the bound.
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
    tried = check_count("tried", tried)
    deadline = Deadline(check_seconds(time_budget))
    verifier = resolve_verifier(method)
    ranks = Ranks(across_ranks)
    held_out, wanted = _without_specification(held_out, check_wanted(specification))
    candidate = Candidate(
        net=net,
        threat=threat,
        wanted=wanted,
        input_key=input_key,
        forward=forward,
        normalized=plain_normalization(normalized),
        outputs=outputs,
    )
    model = candidate.model
    # Loaders draw from the global generator.
    with tracked(logger), seeded("certify_network"):
        stream = open_stream(held_out, (input_key, target_key), groups, ranks.count > 1)
        overlap = candidate.overlap_check()
        other_entries = []
        questions = []
        conditions = set()
        shapes: set[tuple[int, ...]] = set()

        def inspect(chunk: Chunk) -> None:
            if not shapes:
                candidate.settle_threat(chunk)
            overlap.add(chunk.x)
            shapes.add(example_shape(chunk.x))
            asked = candidate.specification(chunk, stream.total)
            if asked is not None:
                questions.append(content_fingerprint(asked))
                conditions.add(asked.condition)
            if resume is not None and forward is not None:  # It may read all of a batch.
                other_entries.append(content_fingerprint(chunk.batch))

        sample = HeldOut(candidate.checked(stream), inspect)
        threat = candidate.threat
        if len(set(ranks.gather((sample.fingerprint, threat.budgets, *questions)))) > 1:
            raise ValueError(
                "the ranks hold different examples. Give each the whole Dataset, or a loader with "
                "a DistributedSampler, or pass across_ranks=False."
            )
        priors = tried * overlap.check(allow_duplicates)
        copies = sample.survey.check(allow_duplicates=allow_duplicates, pays_for_copies=True)
        sharing = Ranks(ranks.count > 1 and ranks.hold_same_model(net))
        with open_journal(
            resume,
            sharing,
            model=(net, forward, candidate.normalized, outputs),
            data=(sample.fingerprint, sample.layout, other_entries + questions),
            threat=threat,
        ) as journal:
            search = Search(
                method=verifier if model.takes_verifier else None,
                deadline=deadline,
                journal=journal,
                progress=progress and ranks.rank == 0,
            )
            proofs = ProofCounter(
                chunks=partial(_chunks, candidate, sample, stream.total),
                count=sample.count,
                radius=threat.radius,
                search=search,
                ranks=sharing,
            ).run()
        own_boxes = any(has_own_boxes(threat, shape) for shape in shapes)
        # Equal rows count once in m and each time as errors, which holds whether or not they are
        # independent.
        distinct = sample.count - copies
        certificate = holdout_certificate(
            min(proofs.unproved, distinct),
            m=distinct,
            delta=float(delta),
            priors=priors,
            subject=model.subject,
            alpha=model.alpha,
            verifier=proofs.method,
            grouped=groups is not None,
            risk="worst_case",
            threat=replace(threat, bounds=None) if own_boxes else threat,
            own_boxes=own_boxes,
            condition=in_common(conditions),
            data=sample.fingerprint,
        )
        log_certificate(logger, certificate)
    return certificate


def _without_specification(held_out: Any, wanted: Wanted | None) -> tuple[Any, Wanted | None]:
    """Inputs that come with a specification and no targets get targets that nothing reads."""
    is_pair = isinstance(held_out, tuple | list) and len(held_out) == 2
    if is_pair and isinstance(held_out[1], Specification):
        if wanted is not None:
            raise ValueError("give the specification in the pair or as specification=, not both.")
        x, wanted = held_out
    elif isinstance(wanted, Specification) and isinstance(held_out, Tensor | np.ndarray):
        x = held_out
    else:
        return held_out, wanted
    return (x, np.zeros(row_count(x), np.int64)), wanted


def _chunks(candidate: Candidate, sample: HeldOut, total: int) -> Iterator[tuple[Tensor, Prove]]:
    def prove(chunk: Chunk, rows: Tensor, search: Search) -> Verdicts:
        return candidate.proofs(chunk, rows, total, search)

    for places, chunk in sample.again():
        yield places, partial(prove, chunk)
