"""The whole PAC-Bayes pipeline in one call, and in one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pytorch_lightning.loggers import Logger
from torch import nn
from torch.utils.data import Dataset

from lightning_robust.bounds.theorems import check_delta
from lightning_robust.core.checks import check_count
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.training.interval_training import IntervalTraining
from lightning_robust.pac_bayes.certify import certify
from lightning_robust.pac_bayes.datamodule import PacBayesDataModule, read_test_set
from lightning_robust.pac_bayes.defaults import resolve_request
from lightning_robust.pac_bayes.evaluate import evaluate_vote
from lightning_robust.pac_bayes.posterior import PosteriorModule, voters_of
from lightning_robust.pac_bayes.preconditions import check_posterior, check_provable, check_within
from lightning_robust.pac_bayes.prior import PriorModule
from lightning_robust.pac_bayes.stages import (
    Stages,
    default_defense,
    default_schedule,
    drawn_vote_defaults,
    trainer_settings,
)
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.vote_risks import VoteRisks
from lightning_robust.threat import Threat, require_network_norm
from lightning_robust.threat.region import Normalization, plain_normalization
from lightning_robust.tracking.artifacts import log_model
from lightning_robust.tracking.logger import mlflow_logger
from lightning_robust.tracking.status import best_effort
from lightning_robust.tracking.tracked_run import TrackedRun
from lightning_robust.votes.monte_carlo import plan_blocks
from lightning_robust.votes.perturbations import Perturbations, check_attack, paper_attack


@dataclass(frozen=True)
class CertifiedRun:
    """What `fit_and_certify` returns. Print it for the certificate and the test risks.

    Attributes:
        certificate: The bound on the vote's risk.
        posterior: The vote.
        data: The split, for further calls of `certify`.
        test_risks: Estimates on the test set, or None without one.
        run_id: The MLflow run, or None with another logger.
    """

    certificate: Certificate
    posterior: PosteriorModule
    data: PacBayesDataModule
    test_risks: VoteRisks | None
    run_id: str | None

    @property
    def baseline(self) -> Certificate | None:
        """The Clopper-Pearson certificate of the prior's mean network."""
        return self.certificate.baseline

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.certificate, self.test_risks) if part)


def fit_and_certify(
    net: nn.Module,
    train_set: Dataset,
    test_set: Dataset | None,
    threat: Threat | Attack,
    *,
    risk: str | None = None,
    bound_size: int | Literal["all"] | None = None,
    variance: float | Sequence[float] = 1e-6,
    attack: Attack | None = None,
    defense: Attack | IntervalTraining | Threat | Literal["auto"] | None = "auto",
    prior_epochs: int | None = None,
    posterior_epochs: int = 2,
    delta: float = 0.05,
    n: int = 50,
    draws: int | None = None,
    test_examples: int | None = 2500,
    seed: int = 0,
    logger: Logger | bool | None = None,
    data_kwargs: Mapping[str, Any] | None = None,
    prior_kwargs: Mapping[str, Any] | None = None,
    posterior_kwargs: Mapping[str, Any] | None = None,
    trainer_kwargs: Mapping[str, Any] | None = None,
    vote: Literal["exact", "drawn"] | None = None,
    kl_budget: float | None = None,
    method: Any = None,
    groups: Any = None,
    outputs: str | None = None,
    normalized: Normalization | None = None,
    form: str | None = None,
) -> CertifiedRun:
    """Train a prior and a posterior over `net`, certify their vote, and test it.

    By default it bounds the worst-case risk of `run.posterior(x)`, which holds against any attack.

    Args:
        net: Any classifier. It is left unchanged. Its weights must not have learned from
            `train_set`, part of which becomes S.
        train_set: A Dataset of (x, y), which is split into S′ and S.
        test_set: The same, or None.
        threat: An L∞ or L2 threat, or an attack in its place, which then stands for `attack` too.
        risk: "averaged", "averaged_max" or "worst_case". The default is as in `certify`.
        bound_size: m, the size of S. The default is 5,000, or half of a smaller training set.
            "all" leaves the prior untrained.
        variance: λ. Given several, a posterior is trained for each and the best is certified;
            T counts them.
        attack: What the averaged risks hold against, so naming one implies such a risk. The
            default is PGD_U.
        defense: How the prior trains, as in `PriorModule`. "auto" is certified training for the
            worst case, and for a shallow network under L∞; otherwise it is PGD.
        prior_epochs: The epochs on S′, which T counts. The default is 20, or up to 150 to make
            about 2,000 steps. If that is at most 30, only the last 3 are candidates and counted.
        posterior_epochs: The epochs on S. With 0, the posterior is the prior.
        delta: The probability that the bound fails.
        n: The number of perturbations for each example.
        draws: The Monte Carlo draws, which imply the exact vote, as in `certify`.
        test_examples: Test on at most this many examples, or on all if None.
        seed: It decides the split, training and the certificate, but not `net`'s initial weights.
        logger: The default is `mlflow_logger("lightning-robust")`. False logs nothing.
        data_kwargs: Further arguments of `PacBayesDataModule`, such as `augment`.
        prior_kwargs: Further arguments of `PriorModule`, such as `optimizer` or `tried`.
        posterior_kwargs: Further arguments of `PosteriorModule`, such as `voters`. Up to the
            default variance, a drawn vote's `vote_size` is 5.
        trainer_kwargs: Further arguments of both Trainers. They run on one GPU or on the CPU,
            unless `devices` or `strategy` asks for more.
        vote: "drawn" or "exact", as in `certify`.
        kl_budget: As in `PosteriorModule`. For a drawn vote the default is 0.02 or, with
            `bound_size="all"`, m/10 for a single voter.
        method: The verifier of the worst case, as in `certify`.
        groups: One id for each row of `train_set`, as in `PacBayesDataModule`.
        outputs: "logits" or "probabilities", where the network leaves that open.
        normalized: (mean, std), if the data is normalised and the threat is in raw units.
        form: The inequality, which implies the exact vote, as in `certify`.
    """
    if isinstance(threat, Attack):
        attack = threat if attack is None else attack
        threat = threat.threat
    require_network_norm(threat)
    request = resolve_request(
        vote=vote,
        risk=risk,
        form=form,
        draws=draws,
        method=method,
        attacked=attack is not None,
        objective=(posterior_kwargs or {}).get("objective"),
    )
    risk = request.risk
    check_delta(delta)
    check_count("posterior_epochs", posterior_epochs, least=0)
    if test_examples is not None:
        check_count("test_examples", test_examples)
    attack = paper_attack(threat) if attack is None else attack
    check_attack(attack)
    trainers = trainer_settings(trainer_kwargs or {})
    splitting = _given(seed=seed, groups=groups) | dict(data_kwargs or {})
    data = PacBayesDataModule(train_set, test_set, bound_size, **splitting)

    if normalized is None:
        normalized = attack.normalized or getattr(defense, "normalized", None)
    settings = _given(seed=seed, outputs=outputs, normalized=normalized) | dict(prior_kwargs or {})
    normalized = plain_normalization(settings.get("normalized"))
    check_within(data.split.x, threat, normalized)
    if defense == "auto":
        defense = default_defense(net, settings, data.split, threat, risk)
    if prior_epochs is None:
        prior_epochs, candidates = default_schedule(data, trainers)
        settings.setdefault("pick_last", candidates)
    prior = PriorModule(net, variance, defense, **settings)
    settings = (
        drawn_vote_defaults(data, prior.hparams["variance"]) if request.vote == "drawn" else {}
    )
    settings |= _given(objective=risk, attack=attack, threat=threat, delta=delta, seed=seed)
    settings |= _given(kl_budget=kl_budget) | dict(posterior_kwargs or {})
    stages = Stages(prior, data, settings, trainers)
    if not stages.data_free:
        check_count("prior_epochs", prior_epochs)

    # Whatever a later step would refuse is refused now, before any training.
    trial = stages.untrained_posterior()
    check_posterior(trial, data.split)
    if risk == "worst_case":
        check_provable(trial.prior, data.split, threat)
    Perturbations(trial.prior, attack, n, seed)
    plan_blocks(len(data.bound_set), 1 if draws is None else draws)
    if test_set is not None:
        check_within(read_test_set(data)[0], threat, normalized)

    log = mlflow_logger("lightning-robust") if logger is None or logger is True else logger or None
    examples = data.split.x, data.split.y
    with TrackedRun(log, threat=threat, model_kind="vote", data=examples, seed=seed):
        if log:
            sizes = {"bound_size": len(data.bound_set), "batch_size": data.batch_size}
            epochs = {"prior_epochs": prior_epochs, "posterior_epochs": posterior_epochs}
            asked = {"risk": risk, "vote": request.vote, "delta": delta, "n": n}
            log.log_hyperparams(asked | sizes | epochs)
        posterior = stages.train(prior_epochs, posterior_epochs, log)
        voters_of(posterior)  # The run shows this vote, so its checkpoint must record that.
        with best_effort("the checkpoint"):
            log_model(log, posterior, example=data.split.x[:2])
        shared: dict[str, Any] = {"n": n, "seed": seed, "logger": log}
        shared["progress"] = trainers.get("enable_progress_bar", True)
        claim: dict[str, Any] = {"risk": risk, "vote": request.vote, "form": request.form}
        claim |= {"method": request.verifier, "draws": draws}
        certificate = certify(posterior, data, attack, delta, **claim, **shared)
        risks = None
        if test_set is not None:
            risks = evaluate_vote(posterior, data, attack, max_examples=test_examples, **shared)
    return CertifiedRun(certificate, posterior.cpu(), data, risks, getattr(log, "run_id", None))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
