"""Tables 1 to 3 of Viallard et al. Run it again to continue a grid that was stopped."""

from itertools import product
from pathlib import Path

import pandas as pd
from _cli import run
from _digits import parse_classes
from _paper_cells import ATTACKS, METHODS, Row, Settings

from lightning_robust import Threat, TrackedRun, load_mnist, load_results, mlflow_logger, rounded_up

EXPERIMENT = "paper-grid"
KEYS = ["pair", "radius", "defense", "attack", "method"]


def finished_cells(settings: Settings) -> pd.DataFrame:
    """The store's finished cells for these settings, indexed by KEYS."""
    try:
        runs = load_results(EXPERIMENT)
    except (ValueError, FileNotFoundError):  # The first run.
        runs = pd.DataFrame()
    runs = runs.reindex(columns=runs.columns.union([*KEYS, "status", "settings"]))
    done = runs[(runs.status == "FINISHED") & (runs.settings == repr(settings))]
    return done.drop_duplicates(KEYS, keep="last").set_index(KEYS)


def table(cells: pd.DataFrame) -> pd.DataFrame:
    """Test risks are estimates; Theorems 6 and 7 are upper bounds, with the factor 2."""
    columns = {
        "baseline": ("baseline", "test/astuteness_upper", lambda v: f"{1 - v:.4f}"),
        "averaged": ("averaged", "test/averaged_risk", "{:.4f}".format),
        "Theorem 6": ("averaged", "certificate/averaged/theorem6/bound", rounded_up),
        "averaged-max": ("averaged_max", "test/averaged_max_risk", "{:.4f}".format),
        "Theorem 7": ("averaged_max", "certificate/averaged_max/theorem7/bound", rounded_up),
        "white-box": ("averaged", "test/astuteness_upper", lambda v: f"{1 - v:.4f}"),
        "prior mean": ("averaged", "certificate/averaged/theorem6/baseline_bound", rounded_up),
    }
    return pd.DataFrame(
        {
            title: cells.xs(method, level="method")[metric].map(show)
            for title, (method, metric, show) in columns.items()
        }
    )


def main(
    data_dir: Path | None = None,
    pairs: tuple[str, ...] = ("1v7", "4v9", "5v6"),
    radii: tuple[float, ...] = (0.1, 0.3),
    defenses: tuple[str, ...] = ("none", "UNIF", "PGD_U", "IFGSM_U"),
    settings: Settings = Settings(),  # noqa: B008
) -> pd.DataFrame:
    """Run each defense against each attack, one nested MLflow run a cell, and print the table.

    Args:
        data_dir: The folder of MNIST's IDX files. Without it they are downloaded.
        pairs: The pairs of digits.
        radii: The L∞ radii.
        defenses: Any of none, UNIF, PGD_U and IFGSM_U.
        settings: The size of each cell.
    """
    if unknown := set(defenses) - {"none", "UNIF", *ATTACKS}:
        raise ValueError(f"unknown defenses: {sorted(unknown)}.")
    done = finished_cells(settings).index
    for radius, pair, defense in product(radii, pairs, defenses):
        cells = [(pair, f"{radius:g}", defense, *cell) for cell in product(ATTACKS, METHODS)]
        if not (cells := [cell for cell in cells if cell not in done]):
            continue
        sets = load_mnist(data_dir, classes=parse_classes(pair))
        threat = Threat("linf", radius, bounds=(0, 1))
        about = {"threat": threat, "data": sets[0].tensors, "seed": settings.seed}
        parent = mlflow_logger(EXPERIMENT, run_name=f"{pair}, L∞ {radius:g}, {defense}")
        with TrackedRun(parent, model_kind="prior", **about):
            row = Row(sets, threat, defense, settings, parent)
            for cell in cells:
                print(*cell, flush=True)
                tags = dict(zip(KEYS, cell, strict=True), settings=repr(settings))
                logger = mlflow_logger(
                    EXPERIMENT, run_name=" ".join(cell), parent=parent, tags=tags
                )
                kind = "network" if tags["method"] == "baseline" else "vote"
                with TrackedRun(logger, model_kind=kind, **about) as tracked:
                    row.measure(tags["method"], tags["attack"], tracked)
    result = table(finished_cells(settings))
    print(f"{table.__doc__}\n{result.to_string()}")
    return result


if __name__ == "__main__":
    run(main)
