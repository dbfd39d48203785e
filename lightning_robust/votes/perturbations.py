"""ω: the distribution of perturbations that the averaged risks are about."""

import copy
from functools import partial

import torch
from torch import Tensor

from lightning_robust.core.checks import check_count
from lightning_robust.core.seeds import derive_seed, stream
from lightning_robust.networks.attacks.base import Attack
from lightning_robust.networks.attacks.gradient import IFGSM, PGD
from lightning_robust.networks.attacks.margin import MarginAttack
from lightning_robust.networks.attacks.uniform import Uniform
from lightning_robust.threat import Threat
from lightning_robust.threat.region import Normalization
from lightning_robust.votes.gaussian import GaussianNetwork

MAX_PERTURBATIONS = 10_000
_CHUNK_VALUES = 2**23
_CHUNK_EXAMPLES = 200
# Any other attack might let one example's result depend on its batch.
_PER_EXAMPLE = (PGD, IFGSM, Uniform, MarginAttack)


def paper_attack(threat: Threat) -> Attack:
    """PGD_U of Viallard et al."""
    return PGD(threat, steps=20, noise=0.01)


def check_attack(attack: Attack) -> None:
    if not isinstance(attack, Attack):
        raise TypeError(
            f"attack must be one of this package's attacks, such as PGD(threat), not a "
            f"{type(attack).__name__}: a bare function could look at the posterior."
        )


def check_perturbation_count(n: int) -> int:
    if check_count("n", n) > MAX_PERTURBATIONS:
        raise ValueError(f"n is {n:,}, above the limit of {MAX_PERTURBATIONS:,}.")
    return int(n)


def in_units(attack: Attack, normalized: Normalization | None) -> Attack:
    """The attack, for a network whose inputs are normalised so."""
    check_attack(attack)
    if attack.normalized == normalized:
        return attack
    if attack.normalized is not None:
        raise ValueError(
            f"the attack has normalized={attack.normalized}, but the prior has {normalized}. "
            "Give normalized= to PriorModule or fit_and_certify alone, and attacks take it over."
        )
    attack = copy.copy(attack)
    attack.normalized = normalized
    return attack


def resolve_attack(
    attack: Attack | None, threat: Threat | None, normalized: Normalization | None
) -> tuple[Attack | None, Threat | None]:
    """Fill in each from the other."""
    if attack is None and threat is None:
        return None, None
    attack = in_units(paper_attack(threat) if attack is None else attack, normalized)  # type: ignore[arg-type]
    if threat not in (None, attack.threat):
        raise ValueError(f"the attack is for {attack.threat}, but threat= is {threat}.")
    return attack, attack.threat


class Perturbations:
    """n perturbations for each example, from an attack on one network drawn from the prior."""

    def __init__(self, prior: GaussianNetwork, attack: Attack, n: int, seed: int) -> None:
        self.attack = in_units(attack, prior.normalized)
        self.n = check_perturbation_count(n)
        self.seed = seed
        with torch.inference_mode(False):
            self._network = prior.voter(stream("omega", seed))

    def __call__(self, x: Tensor, y: Tensor, ids: Tensor, split: str) -> Tensor:
        """(N, n, ...). An example's randomness is decided by its split and its id there."""
        seed = derive_seed("perturbations", split, self.seed, self.attack.seed)
        size = len(x) if type(self.attack) in _PER_EXAMPLE else 1
        batches = zip(x.split(size), y.split(size), ids.split(size), strict=True)
        search = partial(self.attack.before_noise, self._network, seed=seed)
        found = [search(inputs, labels, ids=names) for inputs, labels, names in batches]
        return self.attack.with_noise(x, torch.cat(found), self.n, seed=seed, ids=ids)


def chunk_size(x: Tensor, n: int = 1) -> int:
    """How many examples to work on at once, when each has n copies."""
    return max(1, min(_CHUNK_EXAMPLES, _CHUNK_VALUES // (n * x[0].numel())))
