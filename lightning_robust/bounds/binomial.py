"""The test-set bound for one fixed classifier."""

from scipy.special import betainccinv


def clopper_pearson_upper(errors: int, n: int, delta: float) -> float:
    """Bound an error rate from `errors` in `n` independent trials, with probability 1 - delta.

    The one-sided interval of Clopper and Pearson (1934).
    """
    if errors == n:
        return 1.0
    return float(betainccinv(errors + 1, n - errors, delta))
