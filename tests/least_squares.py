"""Non-negative least squares, for the oracles of L2 distances."""

import numpy as np
import scipy
from packaging.version import Version
from scipy.optimize import lsq_linear, nnls


def nonnegative_solution(matrix, goal):
    if Version(scipy.__version__) < Version("1.16"):  # Its nnls gives wrong answers.
        return lsq_linear(matrix, goal, (0, np.inf), "bvls", tol=1e-14, max_iter=10_000).x
    return nnls(matrix, goal, maxiter=10_000)[0]
