"""The audit's arguments and its steps.

The command builds its flags from this signature, so this file imports nothing slow at the top.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from lightning_robust.core.checks import check_count, check_seconds

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

    from lightning_robust.auditing.report import AuditReport
    from lightning_robust.auditing.tables.table import Table

Kind = Literal["knn", "kernel", "network", "forest", "boosted", "linear", "constant"]


def audit(
    data: "str | Path | IntoDataFrame | Table",
    label: str | int | None = None,
    radius: float | None = None,
    *,
    model: Any = None,
    threat: Any = None,
    min_astuteness: float | None = None,
    train: "str | Path | IntoDataFrame | None" = None,
    norm: str = "linf",
    scale: str = "minmax",
    test_size: int | None = None,
    k: int = 5,
    models: Sequence[Kind] = get_args(Kind),
    time_budget: float | None = None,
    classes: Sequence[Any] | None = None,
    allow_code_execution: bool = False,
    respell_categories: bool = False,
    allow_unseen_categories: bool = False,
    ignore: Sequence[str] = (),
    categories: bool = True,
    fill_missing: bool = True,
    drop_missing: bool = False,
    header: bool | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    percent: str | None = None,
    first_index: int | None = None,
    encoding: str = "utf-8-sig",
    seed: int = 0,
    experiment: str = "audit",
    logger: Any = None,
    share_rows: bool = False,
    progress: bool = True,
) -> "AuditReport":
    """Find how robust your model is on a table, or how robust some simple models are.

    With a model, every row is a test row. Without one, the rows are split at random, and several
    models are trained and compared. Each gets a bracket on its astuteness, beside the constant
    classifier and the ceiling that the test rows allow.

    Args:
        data: A CSV, TSV, Excel, ARFF, Parquet, LIBSVM or NPZ file. In Python, also a pandas or
            polars DataFrame. Your model receives the columns in their own types.
        label: The column of classes, or its position in a file without a header. ARFF and LIBSVM
            need none, nor does an NPZ file with the arrays x and y.
        radius: The threat's radius, in scaled units. By default it is half of a typical row's
            distance to the boundary of 1-NN. With `threat`, it replaces that threat's radius,
            which multiplies every budget. The curves run from 0 to four times the radius.
        model: Your own classifier: a skops, XGBoost or LightGBM file, or an import path such as
            package.module:name. In Python, also a fitted model, or a dict of them by name, of
            which the first is the report's subject.
        threat: A YAML file that says what each column may do, in its own units. In Python, also
            such a mapping, or a `Threat`. It takes the place of `norm` and `scale`.
        min_astuteness: The share of the test rows that must be proved for the audit to pass.
        train: A table to train the compared models on. Then every row of `data` is a test row.
        norm: "linf", "l2" or "l1". There is no network under "l1".
        scale: "minmax" for units of each feature's range, "standard" for its standard
            deviation, or "none".
        test_size: The number of test rows of a split. The default is a quarter, and at most 1,000.
        k: The number of neighbours of the second k-NN.
        models: The kinds of model to train, among knn, kernel, network, forest, boosted, linear
            and constant.
        time_budget: Seconds for each model's search. Without it the effort is fixed, so the same
            inputs give the same figures.
        classes: The table's name for each class of your model, in the model's order. It is for
            a model that was fitted on class indices.
        allow_code_execution: Load a pickle, or a skops file with types of your own. That runs
            code from the file, so use it only for files that you trust.
        respell_categories: Where the table spells a category otherwise than your model learned it,
            as in another letter case, give the model its own spelling.
        allow_unseen_categories: Give your model the categories as they are, even if they are
            spelled otherwise or it never saw most of them.
        ignore: Columns to leave out. IDs, dates and free text are left out anyway, with a note.
        categories: Use columns of text as features.
        fill_missing: Keep the rows that lack a number, in place of an error.
        drop_missing: Leave out the rows that lack a value.
        header: False for a file without a header, and true for a header that looks like data.
        sheet: The worksheet of an Excel file, if several hold the label.
        decimal: "." or ",". By default it is the comma only where the file leaves no doubt.
        percent: "fraction" if your model learned 5.3% as 0.053, and "number" if as 5.3.
        first_index: The index of a LIBSVM file's first feature, 0 or 1, where that is in doubt.
        encoding: The encoding of a text file.
        seed: It decides the split and the training.
        experiment: The MLflow experiment, if no logger is given.
        logger: An MLflow logger for the parent run, or False for no tracking.
        share_rows: Upload the report's rows and witnesses, and models that hold rows, to an MLflow
            store outside your own folder. A `logger` has this setting itself.
        progress: Say on standard error what a long audit is doing.
    """
    from lightning_robust.auditing.categories import UnseenPolicy
    from lightning_robust.auditing.own_models import own_models
    from lightning_robust.auditing.progress import Progress
    from lightning_robust.auditing.split import split_table
    from lightning_robust.auditing.steps import Request, run_audit
    from lightning_robust.auditing.study import plan_study
    from lightning_robust.auditing.tables.table import Table, read_table
    from lightning_robust.auditing.threat_file import choose_threat

    _check_arguments(models, scale, min_astuteness)
    check_count("k", k)
    check_count("seed", seed, least=0)
    check_seconds(time_budget)
    if share_rows and logger not in (None, True, False):
        raise ValueError(
            "share_rows is your logger's setting: mlflow_logger(..., share_rows=True)."
        )
    ball_or_budgets = choose_threat(threat, norm, radius)
    options: dict[str, Any] = {
        "categories": categories,
        "fill_missing": fill_missing,
        "drop_missing": drop_missing,
        "ignore": ignore,
        "header": header,
        "sheet": sheet,
        "decimal": decimal,
        "percent": percent,
        "first_index": first_index,
        "encoding": encoding,
    }
    with Progress(progress) as steps:
        own = own_models(model, allow_code_execution)
        first = next(iter(own.values()), None)
        if first is not None:
            options |= first.read_options()
        table = data if isinstance(data, Table) else read_table(data, label, train=train, **options)
        scaling = scale if threat is None else "none"
        split = split_table(table, test_size, scaling, seed, trains=not own)
        known = first.known_categories(table) if first else {}
        files = {"data": data, "train": train, "threat": threat, "model": first and first.source}
        request = Request(
            own=own,
            classes=classes,
            unseen=UnseenPolicy(respell_categories, allow_unseen_categories),
            kinds=models,
            k=k,
            time_budget=time_budget,
            minimum=min_astuteness,
            files={role: str(file) for role, file in files.items() if isinstance(file, str | Path)},
            progress=steps,
        )
        study = plan_study(table, split, ball_or_budgets, known, seed)
        return run_audit(study, request, logger, experiment, share_rows)


def _check_arguments(models: Sequence[str], scale: str, minimum: float | None) -> None:
    if not models or not set(models) <= set(get_args(Kind)):
        raise ValueError(f"models must list some of {', '.join(get_args(Kind))}, not {models!r}.")
    if scale not in ("minmax", "standard", "none"):
        raise ValueError(f"scale must be 'minmax', 'standard' or 'none', not {scale!r}.")
    if minimum is not None and not 0 <= minimum <= 1:
        raise ValueError(f"min_astuteness is a share from 0 to 1, such as 0.6, not {minimum}.")
