"""Certify the six tasks of Viallard et al. (2021), with settings that are fixed beforehand."""

import math
from pathlib import Path
from typing import Any, Literal

import mnist
import pandas as pd
from _cli import run

# Theorem 6 on the averaged risk with tree voters, from Viallard's thesis: at L∞ 0.1 and L2 1.0.
AUTHORS = {
    "1v7": {"linf": 0.046, "l2": 0.065},
    "4v9": {"linf": 0.200, "l2": 0.360},
    "5v6": {"linf": 0.131, "l2": 0.157},
    "sandal-boot": {"linf": 0.207, "l2": 0.227},
    "top-pullover": {"linf": 0.205, "l2": 0.203},
    "coat-shirt": {"linf": 0.764, "l2": 0.768},
}
FASHION = {"sandal-boot": "5v9", "top-pullover": "0v2", "coat-shirt": "4v6"}
RADII = {"linf": 0.1, "l2": 1.0}


def main(
    *,
    settings: dict[str, dict[str, dict[str, Any]]],
    mnist_dir: Path | None = None,
    fashion_dir: Path | None = None,
    tasks: tuple[str, ...] = tuple(AUTHORS),
    norms: tuple[Literal["linf", "l2"], ...] = ("linf", "l2"),
    pilot: bool = False,
) -> pd.DataFrame:
    """Bound each task's worst-case risk, and print it beside the authors' averaged bound.

    Args:
        settings: For "linf" and "l2", and in each for "mnist" and "fashion", arguments of mnist.py.
        mnist_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        fashion_dir: The same for Fashion-MNIST.
        tasks: Some of 1v7, 4v9, 5v6, sandal-boot, top-pullover and coat-shirt.
        norms: "linf" is radius 0.1, and "l2" radius 1.0.
        pilot: Try settings without S or the test set, as in mnist.py.
    """
    unknown = sorted(set(tasks) - set(AUTHORS))
    if unknown:
        raise ValueError(f"there is no task {unknown[0]!r}. Choose among {', '.join(AUTHORS)}.")
    rows = []
    for norm in norms:
        for task in tasks:
            fashion = task in FASHION
            own = settings[norm]["fashion" if fashion else "mnist"]
            certificates = mnist.main(
                FASHION.get(task, task),
                fashion_dir if fashion else mnist_dir,
                fashion,
                RADII[norm],
                norm=norm,
                pilot=pilot,
                **own,
            )
            bounds = {"hold-out, worst_case": certificates[0].baseline.bound}
            bounds |= {f"{each.subject}, {each.risk}": each.bound for each in certificates}
            theirs = {"authors', averaged": AUTHORS[task][norm]}
            rows.append({"task": task, "norm": norm, "radius": RADII[norm]} | bounds | theirs)
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, na_rep="", float_format=rounded_up))
    return table


def rounded_up(bound: float) -> str:
    return f"{math.ceil(round(bound * 1e4, 8)) / 1e4:.4f}"


if __name__ == "__main__":
    run(main)
