"""The whole PAC-Bayes pipeline in one call, and in one run."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger
from torch import nn
from torch.utils.data import Dataset

from lightning_robust.attacks.base import Attack
from lightning_robust.attacks.gradient import PGD
from lightning_robust.bounds.theorems import check_delta
from lightning_robust.callbacks.bound_logger import BoundLogger
from lightning_robust.certification.monte_carlo import plan_blocks
from lightning_robust.certification.pac_bayes import check_risk
from lightning_robust.certification.perturbations import Perturbations, paper_attack
from lightning_robust.certification.validation import check_network
from lightning_robust.checks import check_count
from lightning_robust.data.fingerprint import fingerprint
from lightning_robust.data.pac_bayes import PacBayesDataModule
from lightning_robust.modules.posterior import PosteriorModule
from lightning_robust.modules.prior import PriorModule
from lightning_robust.networks.copies import copy_network
from lightning_robust.results.certificate import Certificate
from lightning_robust.results.vote_risks import VoteRisks
from lightning_robust.threat import Threat, check_inputs, require_network_norm
from lightning_robust.tracking.artifacts import log_model
from lightning_robust.tracking.context import log_context
from lightning_robust.tracking.logger import mlflow_logger, tracked
from lightning_robust.tracking.status import best_effort
from lightning_robust.training.interval_training import IntervalTraining
from lightning_robust.verification.intervals import IntervalNetwork
from lightning_robust.verification.tracing import UnsupportedOperation
from lightning_robust.workflows.pac_bayes.certify import certify
from lightning_robust.workflows.pac_bayes.evaluate import evaluate_vote

# Intervals widen with each layer, and beyond this depth they cost an averaged bound its accuracy.
_SHALLOW_LAYERS = 5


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
    threat: Threat,
    *,
    risk: str = "averaged",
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
) -> CertifiedRun:
    """Train a prior and a posterior over `net`, certify their vote, and test it.

    Args:
        net: Any module from inputs to C logits. It is left unchanged. Its weights must not have
            learned from `train_set`, part of which becomes S.
        train_set: A Dataset of (x, y), which is split into S′ and S.
        test_set: The same, or None.
        threat: An L∞ or L2 threat.
        risk: "averaged", "averaged_max" or "worst_case".
        bound_size: m, the size of S. The default is 5,000, or half of a smaller training set.
            "all" leaves the prior untrained.
        variance: λ. Given several, a posterior is trained for each and the best is certified;
            T counts them.
        attack: What the averaged risks hold against. The default is PGD_U.
        defense: How the prior trains, as in `PriorModule`. "auto" is certified training for the
            worst case, and for a shallow network under L∞; otherwise it is PGD.
        prior_epochs: The epochs on S′, which T counts. The default is 30, or up to 150 on data so
            small that 30 would make fewer than 2,000 steps.
        posterior_epochs: The epochs on S. With 0, the posterior is the prior.
        delta: The probability that the bound fails.
        n: The number of perturbations for each example.
        draws: The Monte Carlo draws, as in `certify`.
        test_examples: Test on at most this many examples, or on all if None.
        seed: It decides the split, training and the certificate, but not `net`'s initial weights.
        logger: The default is `mlflow_logger("lightning-robust")`. False logs nothing.
        data_kwargs: Further arguments of `PacBayesDataModule`, such as `augment`.
        prior_kwargs: Further arguments of `PriorModule`, such as `optimizer` or `tried`.
        posterior_kwargs: Further arguments of `PosteriorModule`, such as `voters`.
        trainer_kwargs: Further arguments of both Trainers.
    """
    require_network_norm(threat)
    check_risk(risk)
    check_delta(delta)
    check_count("posterior_epochs", posterior_epochs, least=0)
    attack = paper_attack(threat) if attack is None else attack
    options: dict[str, Any] = {"enable_checkpointing": False, "enable_model_summary": False}
    options |= trainer_kwargs or {}
    if clash := {"max_epochs", "logger"} & options.keys():
        raise ValueError(
            f"trainer_kwargs cannot hold {clash.pop()}. Use prior_epochs=, posterior_epochs= "
            "and logger=."
        )
    data = PacBayesDataModule(train_set, test_set, bound_size, seed=seed, **data_kwargs or {})
    check_inputs(data._x, threat)
    if defense == "auto":
        defense = _default_defense(net, data, threat, risk)
    prior = PriorModule(net, variance, defense, seed=seed, **prior_kwargs or {})
    data_free = bound_size == "all"
    if prior_epochs is None:
        steps = math.ceil(max(1, len(data.prior_set)) / data.batch_size)
        prior_epochs = min(150, max(30, 2000 // steps))
    if not data_free:
        check_count("prior_epochs", prior_epochs)

    def new_posterior(variance: float | None, data_free: bool = data_free) -> PosteriorModule:
        settings: dict[str, Any] = {"objective": risk, "attack": attack, "threat": threat}
        settings |= {"delta": delta, "seed": seed, **(posterior_kwargs or {})}
        return PosteriorModule(prior, variance=variance, data_free=data_free, **settings)

    # Whatever a later step would refuse is refused now, before any training.
    Perturbations(new_posterior(None, data_free=True).prior, attack, n, seed)
    plan_blocks(len(data.bound_set), 1 if draws is None else draws)
    if test_examples is not None:
        check_count("test_examples", test_examples)
    if test_set is not None:
        check_inputs(data._test_tensors()[0], threat)

    if logger is None or logger is True:
        logger = mlflow_logger("lightning-robust")
    run_logger = logger or None

    def fit(module: pl.LightningModule, epochs: int, logger: Logger | None) -> pl.Trainer:
        callbacks = options.get("callbacks") or []
        callbacks = [callbacks] if isinstance(callbacks, pl.Callback) else list(callbacks)
        callbacks += [BoundLogger()] if isinstance(module, PosteriorModule) else []
        settings: dict[str, Any] = options | {"callbacks": callbacks}
        trainer = pl.Trainer(max_epochs=epochs, logger=logger or False, **settings)
        trainer.fit(module, data)
        return trainer

    def estimate(variance: float) -> float:
        trainer = fit(new_posterior(variance), posterior_epochs, None)
        return trainer.callback_metrics["posterior/bound_estimate"].item()

    with tracked(run_logger):
        if run_logger:
            sizes = {"bound_size": len(data.bound_set), "batch_size": data.batch_size}
            epochs = {"prior_epochs": prior_epochs, "posterior_epochs": posterior_epochs}
            run_logger.log_hyperparams({"risk": risk, "delta": delta, "n": n, **sizes, **epochs})
        content = fingerprint(data._x, data._y)
        log_context(run_logger, threat=threat, model_kind="vote", fingerprint=content, seed=seed)
        if not data_free:
            fit(prior, prior_epochs, run_logger)
        variances = prior.hparams["variance"]
        searched = len(variances) > 1 and posterior_epochs > 0
        posterior = new_posterior(min(variances, key=estimate) if searched else None)
        # A Trainer hands its module back on the CPU.
        trainer = fit(posterior, posterior_epochs, run_logger)
        posterior.to(trainer.strategy.root_device)
        with best_effort("the checkpoint"):
            log_model(run_logger, posterior)
        shared: dict[str, Any] = {"n": n, "seed": seed, "logger": run_logger}
        shared["progress"] = options.get("enable_progress_bar", True)
        certificate = certify(posterior, data, attack, delta, risk=risk, draws=draws, **shared)
        test_risks = None
        if test_set is not None:
            test_risks = evaluate_vote(
                posterior, data, attack, max_examples=test_examples, **shared
            )
    return CertifiedRun(
        certificate, posterior.cpu(), data, test_risks, getattr(run_logger, "run_id", None)
    )


def _default_defense(
    net: nn.Module, data: PacBayesDataModule, threat: Threat, risk: str
) -> Attack | Threat:
    if risk == "worst_case":
        return threat
    check_network(net, data._x, data._y)
    layers = sum(weight.ndim > 1 for weight in net.parameters())
    if threat.norm == "linf" and layers <= _SHALLOW_LAYERS:
        with contextlib.suppress(UnsupportedOperation):
            probe, (x, y) = copy_network(net), data.bound_set[:2]
            x = x.to(next(probe.parameters(), x))
            IntervalNetwork(probe).margins(x, y.to(x.device), threat)
            return threat
    return PGD(threat, steps=10, noise=0.01)
