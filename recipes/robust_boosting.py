"""Mend a tabular model: plain, pruned and robust boosted trees beside the data's ceiling."""

from pathlib import Path

import pandas as pd
from _cli import run
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

from lightning_robust import (
    EstimatorModule,
    RobustBoostingClassifier,
    Threat,
    TrackedRun,
    mlflow_logger,
    prune,
    verify,
)


def plot(table: pd.DataFrame, threat: Threat) -> Figure:
    figure = Figure(figsize=(6.4, 3.9), layout="constrained")
    axes = figure.subplots()
    axes.bar(table.index, table.accuracy, color="#b8c7d9", label="accuracy")
    axes.bar(table.index, table.astuteness_lower, 0.5, color="#173f73", label="proved astuteness")
    ceiling = table.ceiling.iloc[0]
    axes.axhline(ceiling, color="#c8452c", linestyle="--", label="ceiling on astuteness")
    axes.set(ylabel="share of the test rows", ylim=(0, 1.03), title=threat.title)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def main(
    radius: float = 0.1,
    robustness: float = 1.0,
    trees: int = 100,
    output: Path = Path("outputs/robust_boosting.png"),
    seed: int = 0,
) -> pd.DataFrame:
    """Fit each model on scikit-learn's breast cancer table, and log it as a nested MLflow run.

    No classifier can be astute on more of the test rows than the ceiling.

    Args:
        radius: The L∞ radius, as a share of each column's range in the training rows.
        robustness: From 0 to 1, the robust model's weight on the worst case.
        trees: The most trees in each model.
        output: Where the picture goes.
        seed: It decides everything random.
    """
    x, y = load_breast_cancer(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
    scaler = MinMaxScaler(clip=True).fit(x)
    x = scaler.transform(x)
    x_test = scaler.transform(x_test)
    threat = Threat("linf", radius, bounds=(0, 1))
    plain = HistGradientBoostingClassifier(max_iter=trees, max_depth=4, random_state=seed)
    robust = RobustBoostingClassifier(
        threat, robustness=robustness, n_estimators=trees, random_state=seed
    )
    models = {
        "constant": EstimatorModule(DummyClassifier()),
        "plain": EstimatorModule(plain),
        "pruned": EstimatorModule(plain, prune=threat),
        "robust": EstimatorModule(robust),
    }
    ceiling = prune(x_test, y_test, threat).ceiling

    figures = {}
    about = {"threat": threat, "data": (x, y), "seed": seed}
    with TrackedRun(mlflow_logger("robust-boosting", run_name="breast cancer"), **about) as parent:
        parent.log_metrics({"test/ceiling": ceiling})
        for name, model in models.items():
            with parent.child(name, **about) as child:
                model.fit(x, y).log_fit(child.logger)
                verdicts = verify(model, x_test, y_test, threat)
                figures[name] = {
                    "accuracy": verdicts.correct.double().mean().item(),
                    "astuteness_lower": verdicts.lower,
                    "astuteness_upper": verdicts.upper,
                    "ceiling": ceiling,
                }
                child.log_metrics({f"test/{key}": value for key, value in figures[name].items()})
        table = pd.DataFrame.from_dict(figures, orient="index")
        figure = plot(table, threat)
        parent.log_figure(figure, "comparison")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=120)
    print(f"On {len(x_test)} test rows, under {threat}:\n{table.round(3).to_string()}")
    return table


if __name__ == "__main__":
    run(main)
