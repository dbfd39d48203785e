"""The audit's arguments and its steps.

The command builds its flags from this signature, so this file imports nothing slow at the top.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from lightning_robust.core.checks import check_count, check_seconds

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

    from lightning_robust.auditing.hashes import Hash
    from lightning_robust.auditing.own_models import OwnModel
    from lightning_robust.auditing.report import AuditReport
    from lightning_robust.auditing.study import Study
    from lightning_robust.auditing.tables.table import Table

Kind = Literal["knn", "kernel", "network", "forest", "boosted", "robust", "linear", "constant"]


def audit(
    data: "str | Path | IntoDataFrame | Table",
    label: str | int | None = None,
    radius: float | None = None,
    *,
    model: Any = None,
    threshold: float | None = None,
    threat: Any = None,
    min_astuteness: float | Mapping[Any, float] | None = None,
    baseline: Any = None,
    baseline_threshold: float | None = None,
    max_drop: float | Mapping[Any, float] | None = None,
    train: "str | Path | IntoDataFrame | None" = None,
    norm: str = "linf",
    scale: str = "minmax",
    whole_numbers: bool = True,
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
        model: Your own classifier: a skops, XGBoost, LightGBM, CatBoost or ONNX file, an MLflow
            model's URI, or an import path such as package.module:name. In Python, also a fitted
            model, or a dict of them by name, of which the first is the report's subject.
        threshold: The probability from which a model of two classes answers the second, if you
            apply that cut-off outside the model.
        threat: A YAML file that says what each column may do, in its own units. In Python, also
            such a mapping, or a `Threat`. It takes the place of `norm` and `scale`.
        min_astuteness: The share of the test rows that must be proved for the audit to pass. Or a
            share for each of some classes, as in '{Yes: 0.5, all: 0.9}', where all is every row.
        baseline: An earlier model to compare yours with, row by row. It is given as `model` is.
        baseline_threshold: The baseline's cut-off. The default is `threshold`, unless the baseline
            holds one of its own.
        max_drop: The most astuteness that your model may have lost to the baseline on the test
            rows, for the audit to pass. It may be given by class, as `min_astuteness` is.
        train: A table to train the compared models on. Then every row of `data` is a test row.
        norm: "linf", "l2" or "l1". There is no network under "l1".
        scale: "minmax" for units of each feature's range, "standard" for its standard
            deviation, or "none".
        whole_numbers: Keep a column whole if it holds only whole numbers. That applies under
            "linf", and to budgets that do not say `integer`.
        test_size: The number of test rows of a split. The default is a quarter, and at most 1,000.
        k: The number of neighbours of the second k-NN.
        models: The kinds of model to train, among knn, kernel, network, forest, boosted, robust,
            linear and constant.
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
    from lightning_robust.auditing.gates import Gate, check_shares, read_limits
    from lightning_robust.auditing.own_models import known_categories, own_models, read_options
    from lightning_robust.auditing.progress import Progress
    from lightning_robust.auditing.split import split_table
    from lightning_robust.auditing.steps import Request, run_audit
    from lightning_robust.auditing.study import plan_study
    from lightning_robust.auditing.tables.table import Table, read_table
    from lightning_robust.auditing.threat_file import choose_threat, named_dummies

    _check_choices(models, scale)
    check_shares("min_astuteness", min_astuteness)
    check_shares("max_drop", max_drop)
    _require_with("model", model, threshold=threshold, baseline=baseline)
    _require_with("baseline", baseline, baseline_threshold=baseline_threshold, max_drop=max_drop)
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
        "dummies": named_dummies(ball_or_budgets),
    }
    with Progress(progress) as steps, ExitStack() as downloads:
        own = own_models(
            model,
            baseline,
            threshold=threshold,
            baseline_threshold=baseline_threshold,
            allow_code_execution=allow_code_execution,
            downloads=downloads,
        )
        if own:
            options |= read_options(list(own.values()))
        table = data if isinstance(data, Table) else read_table(data, label, train=train, **options)
        scaling = scale if threat is None else "none"
        split = split_table(table, test_size, scaling, seed, trains=not own)
        tested = [table.classes[at] for at in sorted(set(table.y[split.test].tolist()))]
        gate = Gate(
            minimum=read_limits("min_astuteness", min_astuteness, tested),
            max_drop=read_limits("max_drop", max_drop, tested),
        )
        study = plan_study(
            table,
            split,
            ball_or_budgets,
            known_categories(list(own.values()), table),
            seed,
            is_default=threat is None,
            keep_whole=whole_numbers,
        )
        sources = {"data": data, "train": train, "threat": threat}
        files, hashes = _provenance(sources, study, own)
        request = Request(
            own=own,
            classes=classes,
            unseen=UnseenPolicy(respell_categories, allow_unseen_categories),
            kinds=models,
            k=k,
            time_budget=time_budget,
            has_baseline=baseline is not None,
            gate=gate,
            files=files,
            hashes=hashes,
            progress=steps,
        )
        return run_audit(study, request, logger, experiment, share_rows)


def _check_choices(models: Sequence[str], scale: str) -> None:
    if not models or not set(models) <= set(get_args(Kind)):
        raise ValueError(f"models must list some of {', '.join(get_args(Kind))}, not {models!r}.")
    if scale not in ("minmax", "standard", "none"):
        raise ValueError(f"scale must be 'minmax', 'standard' or 'none', not {scale!r}.")


def _require_with(name: str, value: Any, **dependents: Any) -> None:
    """Refuse a setting that would do nothing, above all a gate that could not fail."""
    from lightning_robust.auditing.tables.reading import option

    for dependent, given in dependents.items():
        if given is not None and value is None:
            raise ValueError(f"{option(dependent)} needs {option(name)}.")


def _provenance(
    sources: Mapping[str, Any], study: "Study", own: "Mapping[str, OwnModel]"
) -> "tuple[dict[str, str], dict[str, Hash]]":
    """By role, the names of the files that the audit reads, and the hash of each input."""
    from lightning_robust.auditing.hashes import hash_of, object_hash
    from lightning_robust.auditing.tables.table import Table
    from lightning_robust.auditing.wording import BASELINE
    from lightning_robust.exchange.network import OnnxNetwork

    files = {role: str(each) for role, each in sources.items() if isinstance(each, str | Path)}
    hashes = {}
    for role in ("data", "train"):
        given = sources[role]
        if given is not None:
            is_frame = not isinstance(given, str | Path | Table)
            hashes[role] = hash_of(given, given if is_frame else (study.table.x, study.table.y))
    hashes["threat"] = hash_of(sources["threat"], study.threat)
    for turn, (name, model) in enumerate(own.items()):
        role = "model" if turn == 0 else name if name == BASELINE else f"model {name}"
        hashes[role] = model.source.hash
        if isinstance(model.model, OnnxNetwork):  # They may lie in other files than the graph.
            hashes[f"{role} weights"] = object_hash(dict(model.model.state_dict()))
        if model.source.name is not None:
            files[role] = model.source.name
    return files, hashes
