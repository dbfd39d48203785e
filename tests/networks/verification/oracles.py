"""Exact radii of small ReLU networks, by code that shares nothing with the package."""

import itertools

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

from tests.least_squares import nonnegative_solution


def relu_network(seed, *widths):
    torch.manual_seed(seed)
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=1.5 / layer.in_features**0.5)
    return nn.Sequential(*layers[:-1]).double()


def weights(net):
    return [(m.weight.numpy(force=True), m.bias.numpy(force=True)) for m in net[::2]]


def linf_radius(net, x, label, reach=1.0):
    """The big-M program of Tjeng et al. (2019), over inputs, outputs, switches and the distance."""
    *hidden, (last, last_bias) = weights(net)
    d, n = len(x), sum(len(bias) for _, bias in hidden)
    unit, rules = np.eye(d + 2 * n + 1), []
    values, low, high, at = unit[:d], x - reach, x + reach, d
    rules += [(values - unit[-1], -np.inf, x), (values + unit[-1], x, np.inf)]
    for weight, bias in hidden:
        middle, spread = weight @ (low + high) / 2 + bias, np.abs(weight) @ (high - low) / 2
        low, high, z = (
            np.minimum(middle - spread, 0),
            np.maximum(middle + spread, 0),
            weight @ values,
        )
        values, on = unit[at : at + len(bias)], unit[at + n : at + n + len(bias)]
        rules += [(values - z, bias, np.inf), (values - high[:, None] * on, -np.inf, 0)]
        rules += [(values - z - low[:, None] * on, -np.inf, bias - low)]
        low, at = 0 * low, at + len(bias)
    limits = Bounds(
        np.r_[x - reach, np.zeros(2 * n + 1)], np.r_[[np.inf] * (d + n), [1] * n, reach]
    )
    best = np.inf
    for rival in set(range(len(last))) - {label}:
        wins = (last[rival] - last[label]) @ values, last_bias[label] - last_bias[rival], np.inf
        found = milp(
            unit[-1],
            constraints=[LinearConstraint(*rule) for rule in (*rules, wins)],
            integrality=unit[d + n : -1].sum(0),
            bounds=limits,
            options={"mip_rel_gap": 0},
        )
        best = min(best, found.fun if found.success else np.inf)
    return best


def l2_radius(net, x, label):
    """The nearest error in each pattern of active neurons, by least distance programming."""
    *hidden, (last, last_bias) = weights(net)
    best, goal = np.inf, np.eye(len(x) + 1)[-1]
    for pattern in itertools.product([-1, 1], repeat=sum(len(bias) for _, bias in hidden)):
        slope, value, rows, signs = np.eye(len(x)), x, [], iter(pattern)
        for weight, bias in hidden:
            own = np.array([next(signs) for _ in bias])
            slope, value = weight @ slope, weight @ value + bias
            rows.append(own[:, None] * np.c_[slope, -value])
            slope, value = slope * (own > 0)[:, None], value * (own > 0)
        logits = np.c_[last @ slope, -(last @ value + last_bias)]
        for rival in set(range(len(last))) - {label}:
            matrix = np.vstack([*rows, logits[rival] - logits[label]]).T
            residual = matrix @ nonnegative_solution(matrix, goal) - goal
            if residual[-1] < -1e-9:
                best = min(best, np.linalg.norm(residual[:-1] / residual[-1]))
    return best
