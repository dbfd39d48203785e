"""A bound on a classifier's risk, with what it rests on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lightning_robust.bounds.forms import BOUNDS
from lightning_robust.core.files import replacing
from lightning_robust.core.printing import printable
from lightning_robust.results.wording import assumptions, describe
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.threat.condition import Condition

FORMAT = 3
MAX_FILE_BYTES = 10**6


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """With probability at least 1 - delta, the risk on new data is at most `bound`.

    Print it for the guarantee in plain words.

    Attributes:
        bound: The upper bound, capped at 1. For the exact vote it includes the factor 2.
        risk: "averaged", "averaged_max" or "worst_case".
        threat: The ball and the box.
        delta: The probability that the bound fails, Monte Carlo error included.
        m: The number of examples that it was computed on.
        priors: T, the number of candidates in the union bound.
        empirical: The mean loss on those examples, before any correction or factor.
        form: The inequality used.
        kl: KL(posterior‖prior). For a drawn vote it is summed over the voters.
        voter_bound: An upper bound on the expected loss of one drawn voter: no factor 2.
        voters: "hard" or "soft".
        variance: The variance of prior and posterior.
        draws: The number of networks drawn for the Monte Carlo estimate.
        monte_carlo_delta: The part of delta spent on that estimate.
        empirical_upper: `empirical` after the Monte Carlo correction.
        tv: For the form "theorem7_tv", the TV term, which `empirical` includes.
        attack: The attack that the averaged risks hold against, as plain values.
        n: The number of perturbations for each example.
        seed: It fixes the attacked network, the perturbations and the draws.
        data: A fingerprint of the examples.
        baseline: The Clopper-Pearson certificate of the prior's mean network, for the same risk.
        subject: What the bound is about, such as "network", "majority vote" (the exact one) or
            "drawn vote".
        method: "hold_out", "pac_bayes" or "drawn_vote".
        verifier: How the examples were proved. The averaged risks have none.
        alpha: For smoothing, the chance that an example is falsely proved. The bound pays for it.
        grouped: Whether the risk is that on a random row of a new group.
        vote_size: The number of networks in a drawn vote.
        vote_fingerprint: A fingerprint of their weights.
        kl_budget: The limit on `kl` that was declared before training, if any.
        log_ratio: Without a budget, ln posterior/prior at the drawn weights.
        condition: What must hold, if not that the label is kept. An error is a breach of it.
        own_boxes: Whether the attacker also stays in each example's own box. Those boxes are
            data, so `threat` leaves them out.
    """

    bound: float
    risk: str
    threat: Threat
    delta: float
    m: int
    priors: int
    empirical: float
    form: str
    kl: float | None = None
    voter_bound: float | None = None
    voters: str | None = None
    variance: float | None = None
    draws: int | None = None
    monte_carlo_delta: float | None = None
    empirical_upper: float | None = None
    tv: float | None = None
    attack: dict[str, Any] | None = None
    n: int | None = None
    seed: int | None = None
    data: str | None = None
    baseline: "Certificate | None" = None
    subject: str = ""
    method: str = ""
    verifier: str | None = None
    alpha: float = 0.0
    grouped: bool = False
    vote_size: int | None = None
    vote_fingerprint: str | None = None
    kl_budget: float | None = None
    log_ratio: float | None = None
    # Files of formats 1 and 2 lack these, and were all about labels under one box.
    condition: Condition | None = None
    own_boxes: bool = False

    def __post_init__(self) -> None:
        if self.form not in BOUNDS:
            raise ValueError(f"form must be one of {', '.join(BOUNDS)}, not {self.form!r}.")
        if not self.subject:
            self._migrate_format_1()
        if not (0 <= self.empirical <= self.bound <= 1 and 0 < self.delta < 1):
            raise ValueError("a certificate needs 0 ≤ empirical ≤ bound ≤ 1 and 0 < delta < 1.")

    def _migrate_format_1(self) -> None:
        """It had two subjects and one verifier, which followed from the form and the risk."""
        method = BOUNDS[self.form].method
        subject = "network" if method == "hold_out" else "majority vote"
        verifier = "intervals" if self.risk == "worst_case" else None
        vars(self).update(subject=subject, method=method, verifier=verifier)

    @property
    def vacuous(self) -> bool:
        """Whether the bound is 1, and so says nothing."""
        return self.bound >= 1

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the bound needs and no program can check."""
        return assumptions(self)

    def __str__(self) -> str:
        return printable(describe(self))

    def to_json(self) -> str:
        """The text that `save` writes."""
        values = {"format": FORMAT, **self._values(), "assumptions": self.assumptions}
        return json.dumps(values, indent=2) + "\n"

    def _values(self) -> dict[str, Any]:
        baseline = self.baseline and self.baseline._values()
        condition = self.condition and dict(vars(self.condition))
        threat = threat_to_dict(self.threat)
        return vars(self) | {"threat": threat, "baseline": baseline, "condition": condition}

    def save(self, path: str | Path) -> None:
        """Write versioned JSON. The file is replaced whole or not at all."""
        with replacing(path) as partial:
            partial.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote, in this or any earlier release."""
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is not a certificate: it is over {MAX_FILE_BYTES:,} bytes.")
        try:
            values = json.loads(Path(path).read_bytes())
            version = values["format"]
            if version <= FORMAT:
                return cls._from_values(values)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a certificate ({error!r})."
            ) from error
        raise ValueError(
            f"{path} has the newer format {version}, and this version reads up to {FORMAT}. "
            "Upgrade lightning_robust."
        )

    @classmethod
    def _from_values(cls, values: dict[str, Any]) -> Self:
        fields = {k: v for k, v in values.items() if k not in ("format", "assumptions")}
        fields["threat"] = Threat(**values["threat"])
        fields["baseline"] = values["baseline"] and cls._from_values(values["baseline"])
        if fields.get("condition") is not None:
            fields["condition"] = Condition(**fields["condition"])
        return cls(**fields)
