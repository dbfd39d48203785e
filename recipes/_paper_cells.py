"""The cells of the paper's table that share one task and one defense."""

from dataclasses import dataclass
from functools import cache

import pytorch_lightning as pl
import torch
from _networks import NETWORKS

from lightning_robust import (
    IFGSM,
    PGD,
    BoundLogger,
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    Threat,
    Uniform,
    certify,
    evaluate_vote,
)

NOISE = 0.01
ATTACKS = {"PGD_U": PGD, "IFGSM_U": IFGSM}
FORMS = {"averaged": "theorem6", "averaged_max": "theorem7"}
METHODS = ("baseline", *FORMS)


@dataclass(frozen=True)
class Settings:
    """The size of each cell. The defaults are reduced, so that the grid takes about an hour.

    Args:
        network: "small", or the paper's "madry".
        prior_epochs: Also the deterministic baseline's epochs.
        posterior_epochs: The epochs on S.
        defense_steps: The steps of PGD_U and IFGSM_U in training.
        attack_steps: Their steps in certifying and testing.
        bound_size: m.
        n: The perturbations of each example.
        draws: The Monte Carlo draws.
        vote_size: The networks in the tested vote.
        test_examples: The examples that it is tested on.
        variance: λ.
        learning_rate: The prior's and the baseline's.
        seed: It decides everything random.
    """

    network: str = "small"
    prior_epochs: int = 3
    posterior_epochs: int = 1
    defense_steps: int = 5
    attack_steps: int = 20
    bound_size: int = 5000
    n: int = 10
    draws: int = 2500
    vote_size: int = 3
    test_examples: int = 500
    variance: float = 1e-6
    learning_rate: float = 1e-3
    seed: int = 0


class Row:
    """Trains each model when a cell first needs it, and logs its curves to `logger`."""

    def __init__(self, sets, threat: Threat, defense: str, settings: Settings, logger) -> None:
        self.data = PacBayesDataModule(*sets, settings.bound_size, seed=settings.seed)
        self.threat, self.defense, self.settings, self.logger = threat, defense, settings, logger
        self.prior, self.posterior = cache(self._prior), cache(self._posterior)

    def _fit(self, module, epochs, logger, callbacks=()):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(
            max_epochs=epochs,
            logger=logger,
            callbacks=list(callbacks),
            enable_checkpointing=False,
            **quiet,
        )
        trainer.fit(module, self.data)
        return module

    def _prior(self, deterministic: bool) -> PriorModule:
        s = self.settings
        defense = Uniform(self.threat) if self.defense == "UNIF" else None
        if self.defense in ATTACKS:
            noise = 0.0 if deterministic else NOISE
            defense = ATTACKS[self.defense](self.threat, s.defense_steps, noise=noise)
        torch.manual_seed(s.seed)
        prior = PriorModule(
            NETWORKS[s.network](2),
            # Noise this small is lost in float32's rounding: the network is deterministic.
            1e-30 if deterministic else s.variance,
            defense,
            loss="linear",
            learning_rate=s.learning_rate,
            decay=False,
            seed=s.seed,
        )
        return self._fit(prior, s.prior_epochs, False if deterministic else self.logger)

    def _posterior(self, objective: str) -> PosteriorModule:
        s = self.settings
        posterior = PosteriorModule(
            self.prior(False), objective, "soft", decay=False, vote_size=s.vote_size, seed=s.seed
        )
        return self._fit(posterior, s.posterior_epochs, self.logger, [BoundLogger()])

    def measure(self, method: str, attack: str, tracked) -> None:
        """Log one cell's model, its test risk and, for a vote, its certificate."""
        s = self.settings
        if method == "baseline":
            net, (x, y) = self.prior(True), self.data.test_set.tensors
            attacked = ATTACKS[attack](self.threat, s.attack_steps)(net, x, y)
            right = (net(attacked).argmax(1) == y).float().mean().item()
            tracked.log_metrics({"test/astuteness_upper": right})
            tracked.log_model(net)
            return
        omega = ATTACKS[attack](self.threat, s.attack_steps, noise=NOISE)
        shared = {"n": s.n, "seed": s.seed, "logger": tracked.logger, "progress": False}
        posterior = self.posterior(method)
        tracked.log_model(posterior)
        certify(posterior, self.data, omega, form=FORMS[method], draws=s.draws, **shared)
        evaluate_vote(posterior, self.data, omega, max_examples=s.test_examples, **shared)
