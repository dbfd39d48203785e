"""What counts of noisy votes show about the exact smoothed classifier, as pure functions."""

import math
from bisect import bisect_left

import numpy as np
from scipy.special import betainccinv, logsumexp, ndtr, ndtri, xlog1py, xlogy
from scipy.stats import binom

# Far above the rounding of a float32 noise scale and of SciPy's functions.
_SLACK = 1e-6
# A test gives up once a classifier that could pass would err this often with at most this chance.
_FUTILITY = 0.02


class RadiusTest:
    """A one-sided sequential test that the smoothed classifier is right within an L2 radius.

    That holds if the network errs on noisy copies at a rate below q = Φ(−radius / σ) (Cohen et
    al., 2019, Theorem 1). The evidence is the mean likelihood ratio of several lower rates to q.
    At any true rate of q or more it is a supermartingale, so by Ville's inequality it ever reaches
    1 / alpha with probability at most alpha, whenever and however often one looks.

    Args:
        deviations: The radius, in units of σ.
        alpha: The probability of a false proof.
        samples: The most samples that an example may take.
    """

    def __init__(self, deviations: float, alpha: float, samples: int) -> None:
        self._rate = max(float(ndtr(-deviations * (1 + _SLACK) - _SLACK)), 1e-300)
        self._needed = -math.log(alpha)
        self.samples = samples
        # Rates ever closer to q, as far as the samples can tell them from it.
        resolution = math.sqrt(2 * self._needed / (samples * self._rate / (1 - self._rate)))
        count = 1 + max(0, math.floor(-2 * math.log2(resolution)))
        self._lower_rates = self._rate * (1 - 2 ** (-np.arange(count) / 2))
        counts = range(samples + 1)
        failing = bisect_left(counts, True, key=lambda k: not self.proves(np.array(k), samples))
        self._most_errors = failing - 1

    @property
    def can_prove(self) -> bool:
        """Whether the samples suffice at least for an example that never errs."""
        return self._most_errors >= 0

    def proves(self, errors: np.ndarray, seen: int) -> np.ndarray:
        """Where `errors` among `seen` samples are few enough."""
        wrong = errors[..., None]
        right = (seen - errors)[..., None]
        ratios = xlogy(wrong, self._lower_rates / self._rate)
        ratios = ratios + xlog1py(right, (self._rate - self._lower_rates) / (1 - self._rate))
        return logsumexp(ratios, -1) - math.log(len(self._lower_rates)) >= self._needed

    def is_futile(self, errors: np.ndarray, seen: int) -> np.ndarray:
        """Where the remaining samples would hardly bring a proof. Giving up cannot be unsound."""
        passing_rate = max(0, self._most_errors) / self.samples
        unlikely = binom.sf(errors - 1, seen, passing_rate) < _FUTILITY
        return unlikely | (errors > self._most_errors)


def lower_radius(errors: np.ndarray, seen: int, alpha: float) -> np.ndarray:
    """A radius in units of σ that holds with probability 1 - alpha, for a fixed sample size.

    It is Φ⁻¹ of the Clopper-Pearson bound on the share of right votes (Cohen et al., 2019), or 0.
    """
    rate = np.where(errors < seen, betainccinv(errors + 1, np.maximum(seen - errors, 1), alpha), 1)
    return np.maximum(0, -ndtri(rate) * (1 - 2 * _SLACK) - 2 * _SLACK)


def upper_radius(errors: np.ndarray, seen: int, alpha: float) -> np.ndarray:
    """The most, in units of σ, that any number of samples is likely to prove. It may be below 0."""
    share = np.where(errors > 0, betainccinv(seen - errors + 1, np.maximum(errors, 1), alpha), 1)
    return ndtri(share)


def clear_winners(votes: np.ndarray, alpha: float) -> np.ndarray:
    """(N,): the class that leads (N, C) votes, or -1. It is not the likeliest with chance ≤ alpha.

    The two-sided binomial test of the first against the second (Hung and Fithian, 2019).
    """
    second, first = np.sort(votes, axis=1)[:, -2:].T
    clear = 2 * binom.sf(first - 1, first + second, 0.5) <= alpha
    return np.where(clear, votes.argmax(1), -1)


def looks(first: int, last: int, growth: float) -> list[int]:
    """Sample sizes that grow by a factor from `first`, and end at `last`."""
    sizes = [min(first, last)]
    while sizes[-1] < last:
        sizes.append(min(last, max(sizes[-1] + first, math.ceil(sizes[-1] * growth))))
    return sizes
