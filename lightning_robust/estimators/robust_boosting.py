"""Boosted trees that are trained on the worst case.

Stored models name this file and its class, so both keep their names.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _check_sample_weight,
    check_array,
    check_is_fitted,
    column_or_1d,
)

from lightning_robust.core.checks import check_count
from lightning_robust.core.files import replacing
from lightning_robust.core.jit import interruptible
from lightning_robust.core.printing import counted
from lightning_robust.estimators import robust_boosting_export as export
from lightning_robust.estimators import robust_boosting_table as tables
from lightning_robust.estimators.conversion import Conversion
from lightning_robust.threat import Threat, threat_to_dict
from lightning_robust.threat.boxes import has_own_boxes
from lightning_robust.threat.columns import is_frame, is_other_frame, row_count, take_rows
from lightning_robust.threat.whole_numbers import with_whole_numbers
from lightning_robust.trees.boosting.bins import Regions, by_column
from lightning_robust.trees.boosting.forest import Forest, margins
from lightning_robust.trees.boosting.rounds import Examples
from lightning_robust.trees.boosting.training import FEW_ROWS, Training, Validation, growth_for
from lightning_robust.trees.boosting.tree import MAX_DEPTH

FORMAT_VERSION = 1
MAX_CELLS = 2**31  # A fit takes about six bytes for each.
MAX_CLASSES = 1_000
MAX_TOTAL_RATE = 4_000  # It keeps every score below the size up to which float32 adds exactly.


class _Cases(NamedTuple):
    """The examples that a table gives: a row's region if `moves`, and else the row itself."""

    rows: np.ndarray
    moves: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class RobustBoostingClassifier(ClassifierMixin, BaseEstimator):
    """Gradient-boosted trees that are trained to be right on each row's whole region.

    It is a scikit-learn classifier. It takes arrays, sparse matrices, and pandas or polars frames
    with categories and missing values. `verify` is exact on it. The method follows Andriushchenko
    and Hein (2019). It uses as many cores as torch may, and the trees do not depend on how many.

    Args:
        threat: An L∞ ball or budgets, in the units of the columns that this estimator receives.
        robustness: From 0 to 1, the weight of the worst case in the loss. The rest goes to the
            rows as they are, so lower values give up astuteness for accuracy.
        attacked_classes: The labels of the rows that move in the fit. None means all.
        class_weight: "balanced", or a weight for each label.
        n_estimators: The most rounds. A round has a tree for each class, or one for two classes.
        learning_rate: The most that a new tree adds to a score. After the last round all leaves
            are fitted again together, unless that does worse on the held-back rows.
        max_depth: Up to 32. None is 6, or 20 for a table of more than 128 columns.
        early_stopping: Keep the number of rounds that does best on held-back rows, and none unless
            it beats the constant classifier there. False keeps all `n_estimators`.
        progress: Whether to show a bar once the fit has taken two seconds.
        random_state: It decides the held-back rows, and each tree's rows and columns.

    Attributes:
        classes_: The labels, sorted.
        categories_: For each column of categories, by position, those that the fit knew. Any other
            is read as a missing value.
        n_estimators_: The rounds that were kept. With 0 it is the constant classifier.
        validation_score_: After 0, 1, ... rounds, the weighted share of held-back rows that the
            margin proves, before that last fit. These rows chose the model: it is no test figure.

    >>> x, y = [[0.0], [0.1], [0.9], [1.0]], ["low", "low", "high", "high"]
    >>> model = RobustBoostingClassifier(Threat("linf", 0.3), random_state=0).fit(x, y)
    >>> model.predict([[0.4], [0.6]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        threat: Threat,
        *,
        robustness: float = 1.0,
        attacked_classes: Sequence[Any] | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        n_estimators: int = 1000,
        learning_rate: float = 0.2,
        max_depth: int | None = None,
        early_stopping: bool = True,
        progress: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.threat = threat
        self.robustness = robustness
        self.attacked_classes = attacked_classes
        self.class_weight = class_weight
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.max_depth = max_depth
        self.early_stopping = early_stopping
        self.progress = progress
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Fit the trees, and return the model. A fit that fails leaves the last one as it was.

        Args:
            X: The rows, (n, d).
            y: (n,) labels of any kind.
            sample_weight: (n,). Only their proportions matter.
            X_val: Rows to hold back, in place of random ones. Give them if rows come in groups,
                such as one customer's or copies of one image.
            y_val: Their labels.
        """
        self._check_settings()
        if (X_val is None) != (y_val is None) or (X_val is not None and not self.early_stopping):
            raise ValueError("X_val and y_val go together, and need early_stopping=True.")
        before = dict(vars(self))
        try:
            with interruptible():
                self._fit(X, y, sample_weight, X_val, y_val)
        except BaseException:
            self.__dict__ = before
            raise
        if not self.n_estimators_ and len(self.classes_) > 1:
            warnings.warn(
                "No trees beat the constant classifier under this threat, so the model always "
                f"answers {self.classes_.tolist()[self._forest.base.argmax()]!r}. Try a lower "
                "robustness=, a smaller threat, or class_weight='balanced' for a rare class.",
                stacklevel=2,
            )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """(n,): the label with the highest score. A tie goes to the first of `classes_`."""
        likeliest = self._scores(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, C): the softmax of the scores. It ranks rows, but is not calibrated."""
        return softmax(self._scores(X), axis=1)

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores (n, C), or with two classes the lead of the second, (n,)."""
        scores = self._scores(X)
        return scores[:, 1] if scores.shape[1] == 2 else scores

    def proved_margin(self, X: Any, y: Any) -> np.ndarray:
        """(n,): a lower bound on the lead of each row's label, over its region under the threat.

        It is the margin that the fit raises, and lets the attacker choose anew in each tree. Above
        0 it proves the row. Otherwise `verify` may still do so. As in `verify`, every row moves,
        whatever `attacked_classes` says.
        """
        check_is_fitted(self)
        self._check_settings()
        table = self._table(X)
        labels = self._indices(_labels(y, table), "y")
        with interruptible():
            moves = np.ones(len(labels), bool)
            bins = self._reach(table).bins(np.arange(len(labels)), moves, self._forest.cuts)
            return margins(self._forest.worst_scores(by_column(bins), labels), labels)

    def to_xgboost(self) -> Any:
        """An `XGBClassifier` with exactly the same scores, which needs nothing of this package.

        XGBoost's labels are always 0, 1, ..., which are places in `classes_`. The labels themselves
        are in its booster's attribute "classes". Give it columns of text as the type `category`.
        """
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", None)
        return export.to_xgboost(self._forest, names, self.categories_, self.classes_)

    def save(self, path: str | Path) -> None:
        """Write a skops file, which holds no pickle. `load` and the audit's `--model` read it."""
        from lightning_robust.estimators.storage import dump_estimator

        check_is_fitted(self)
        with replacing(path) as partial:
            partial.write_bytes(dump_estimator(self))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """The model that `save` wrote. No code from the file runs."""
        from lightning_robust.estimators.files import load_model

        model = load_model(Path(path).absolute(), allow_code_execution=False)
        if not isinstance(model, cls):
            raise ValueError(f"{path} holds a {type(model).__name__}, not a {cls.__name__}.")
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_forest")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Plain values and arrays only, so that a file needs no trust in another class."""
        state = dict(vars(self)) | {"format_version": FORMAT_VERSION}
        for rows in ("_fit_X", "_val_X"):  # No file holds the user's rows.
            state.pop(rows, None)
        if isinstance(self.threat, Threat):
            state["threat"] = threat_to_dict(self.threat)
        if "_forest" in state:
            state["_forest"] = self._forest.arrays()
        return state

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = dict(stored)
        version = state.pop("format_version", None)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"this RobustBoostingClassifier is stored in format {version!r}, and this release "
                f"reads format {FORMAT_VERSION}. Upgrade lightning_robust."
            )
        try:
            if isinstance(state["threat"], dict):
                state["threat"] = Threat(**state["threat"])
            if "_forest" in state:
                forest = Forest.from_arrays(state["_forest"])
                shape = (state["n_features_in_"], len(state["classes_"]))
                if shape != (len(forest.cuts), len(forest.base)):
                    raise ValueError("its trees are for other columns or classes")
                state["_forest"] = forest
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the stored RobustBoostingClassifier is damaged: {error}.") from None
        self.__dict__.update(state)

    def _fit(self, x: Any, y: Any, sample_weight: Any, x_val: Any, y_val: Any) -> None:
        table = _as_rows(x)
        given = _labels(y, table)
        check_classification_targets(given)
        self.classes_, labels = np.unique(given, return_inverse=True)
        self._learn_columns(table)
        _check_size(table.shape, len(self.classes_))
        generator = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))

        rows, weights = self._weighted_rows(table, labels, sample_weight)
        cases, source = self._cases(rows, labels[rows], weights)
        reach = self._reach(table)
        cuts = reach.cuts(cases.rows, cases.moves, cases.labels, generator)
        bins = reach.bins(cases.rows, cases.moves, cuts)
        validation = None
        if x_val is not None:
            held, held_bins = self._held_back(x_val, y_val, labels, sample_weight, cuts)
            bins = np.concatenate([bins, held_bins])
            validation = Validation([np.arange(len(bins)) >= len(cases.rows)], refit=False)
            cases = _Cases(*map(np.concatenate, zip(cases, held, strict=True)))
        elif self.early_stopping:
            by_row = Validation.of(labels[rows], generator)
            validation = Validation([mask[source] for mask in by_row.held_back], by_row.refit)
        regions = Regions.of(bins, cuts, generator)
        del bins

        growth = growth_for(len(rows), len(regions.order), self.learning_rate, self.max_depth)
        training = Training(
            examples=Examples(regions, cases.labels, cases.weights, len(self.classes_)),
            cuts=cuts,
            growth=growth,
            rounds=self.n_estimators,
            generator=generator,
            progress=self.progress,
        )
        fit = training.run(validation)
        self._forest = fit.forest
        if hasattr(table, "tocsr"):
            # XGBoost reads an absent entry as missing, and must still agree with us.
            complete = np.ones(self.n_features_in_, bool)
            complete[table.indices[np.isnan(table.data)]] = False
            self._forest = fit.forest.with_missing_as_zero(complete)
        self.n_estimators_ = fit.rounds
        self.validation_score_ = fit.held_back_shares
        # Not copies, and only so that `certify_network` can refuse these rows.
        self._fit_X = table
        self._val_X = None if x_val is None else _as_rows(x_val)

    def _check_settings(self) -> None:
        if not isinstance(self.threat, Threat):
            raise TypeError(
                f"threat must be a Threat, such as Threat('linf', 0.1), not {self.threat!r}."
            )
        if self.threat.norm != "linf":
            raise ValueError(
                f"trees are trained under an L∞ ball or budgets, not under {self.threat}. "
                f"Threat('linf', {self.threat.radius:g}) holds that ball, so its proofs cover it."
            )
        if not (isinstance(self.robustness, Real) and 0 <= self.robustness <= 1):
            raise ValueError(f"robustness must be from 0 to 1, not {self.robustness!r}.")
        if not (isinstance(self.learning_rate, Real) and 0.001 <= self.learning_rate <= 1):
            raise ValueError(f"learning_rate must be from 0.001 to 1, not {self.learning_rate!r}.")
        rounds = check_count("n_estimators", self.n_estimators)
        if rounds * (self.learning_rate + 0.001) > MAX_TOTAL_RATE:
            raise ValueError(
                f"n_estimators times learning_rate must stay below {MAX_TOTAL_RATE:,}. Lower one."
            )
        if self.max_depth is not None and check_count("max_depth", self.max_depth) > MAX_DEPTH:
            raise ValueError(f"max_depth must be at most {MAX_DEPTH}, not {self.max_depth}.")
        if not isinstance(self.early_stopping, bool | np.bool_):
            raise ValueError(f"early_stopping must be True or False, not {self.early_stopping!r}.")

    def _learn_columns(self, table: Any) -> None:
        self.n_features_in_ = table.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        names = _names(table)
        if names is not None:
            self.feature_names_in_ = np.array(names, dtype=object)
        self.categories_ = tables.find_categories(table, self.threat)

    def _table(self, x: Any) -> Any:
        """Rows with the columns of the fit."""
        table = _as_rows(x)
        names = _names(table)
        own = list(getattr(self, "feature_names_in_", ()))
        if own and names is not None and names != own:
            raise ValueError(
                "The feature names should match those that were passed during fit, in the same "
                f"order. Pass X[model.feature_names_in_], which are {', '.join(own[:30])}."
            )
        if table.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return table

    def _reach(self, table: Any) -> tables.Reach:
        names = getattr(self, "feature_names_in_", None)
        if has_own_boxes(self.threat, table.shape[1:]):
            raise ValueError(
                "the threat has a box for each example, but a model's threat must hold for new "
                "rows too. Give bounds= one value for each column."
            )
        # Once, so that a warning is about the whole table and not about each chunk of it.
        threat = with_whole_numbers(self.threat, table, names)
        return tables.Reach(table, threat, self.categories_, names)

    def _scores(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self._table(x)
        count, columns = table.shape
        scores = np.empty((count, len(self.classes_)))
        with interruptible():
            for chunk in tables.chunks(count, max(1, columns // 16)):
                values = tables.encode(take_rows(table, chunk), self.categories_)
                scores[chunk] = self._forest.scores(values)
        return scores

    def _indices(self, labels: Any, name: str) -> np.ndarray:
        known = self.classes_.tolist()
        place = {label: at for at, label in enumerate(known)}
        given = np.asarray(labels, dtype=object).reshape(-1).tolist()
        unknown = [label for label in given if label not in place]
        if unknown:
            raise ValueError(
                f"{name} has the label {unknown[0]!r}, but the classes are "
                f"{', '.join(map(repr, known[:30]))}."
            )
        return np.array([place[label] for label in given], np.int64)

    def _attacked(self) -> np.ndarray:
        """(C,), bool."""
        if self.attacked_classes is None:
            return np.ones(len(self.classes_), bool)
        chosen = self.attacked_classes
        indices = self._indices(
            list(chosen) if isinstance(chosen, set) else chosen, "attacked_classes"
        )
        if not len(indices):
            raise ValueError("attacked_classes is empty. Name a label, or give None for all.")
        return np.isin(np.arange(len(self.classes_)), indices)

    def _class_weights(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(C,). "balanced" gives every class the same total of these rows' weights."""
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(labels, weights, len(self.classes_))
            return 1 / np.where(totals > 0, totals, np.inf)
        given = (
            dict(self.class_weight) if isinstance(self.class_weight, Mapping) else self.class_weight
        )
        found = compute_class_weight(given, classes=self.classes_, y=self.classes_)
        if not (np.isfinite(found) & (found >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative, but is {given}.")
        return found

    def _weighted_rows(
        self, table: Any, labels: np.ndarray, sample_weight: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows that count, and their weights."""
        weights = _sample_weights(sample_weight, labels)
        weights = weights * self._class_weights(labels, weights)[labels]
        rows = np.flatnonzero(weights)
        if not len(rows):
            raise ValueError("every row's weight is zero. Give some rows a positive weight.")
        if len(rows) >= FEW_ROWS:
            return rows, weights[rows]
        # With none held back, copies of a row can be exactly the same as a weight.
        firsts, groups = tables.distinct_rows(
            take_rows(table, rows), labels[rows], self.categories_
        )
        return rows[firsts], np.bincount(groups, weights[rows])

    def _cases(
        self, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> tuple[_Cases, np.ndarray]:
        """The examples of these rows, and each one's place among the rows."""
        moving_share = self._attacked()[labels] * float(self.robustness)
        shares = np.column_stack([moving_share, 1 - moving_share])
        source, kind = np.nonzero(shares)
        weights = (weights / weights.mean())[source] * shares[source, kind]
        return _Cases(rows[source], kind == 0, labels[source], weights.astype(np.float32)), source

    def _held_back(
        self, x: Any, y: Any, trained: np.ndarray, sample_weight: Any, cuts: np.ndarray
    ) -> tuple[_Cases, np.ndarray]:
        """The user's own held-back rows, and their bins. Classes weigh as in the training rows."""
        table = self._table(x)
        labels = self._indices(_labels(y, table), "y_val")
        weights = self._class_weights(trained, _sample_weights(sample_weight, trained))[labels]
        if not weights.any():
            raise ValueError("every class in y_val has a weight of zero.")
        cases, _ = self._cases(np.arange(len(labels)), labels, weights)
        return cases, self._reach(table).bins(cases.rows, cases.moves, cuts)


def convert_robust_boosting(model: RobustBoostingClassifier) -> Conversion:
    """The model's trees for the exact search."""
    check_is_fitted(model)
    forest = model._forest
    if len(model.classes_) == 1:
        # A single score is read as the lead of a second class. Here that one never wins.
        forest = replace(forest, base=np.zeros(2, np.float32))
    return Conversion(
        ensemble=forest.ensemble(),
        scores=model.decision_function,
        read=lambda x: tables.encode(x, model.categories_),
        categorical=list(model.categories_),
    )


def _as_rows(x: Any) -> Any:
    """A frame as it is, and anything else as an array or a CSR matrix."""
    if is_frame(x) or is_other_frame(x):
        if 0 in x.shape:
            raise ValueError(f"X needs at least one row and one column, but has shape {x.shape}.")
        return x
    if hasattr(x, "collect"):
        row_count(x)  # It refuses a LazyFrame.
    if torch.is_tensor(x):
        x = x.numpy(force=True)
    if isinstance(x, list | tuple) and np.asarray(x).dtype.kind in "US":
        # NumPy turns every number of a list into text if one cell is text.
        x = np.array(x, dtype=object)
    table = check_array(x, accept_sparse="csr", dtype=None, input_name="X", ensure_all_finite=False)
    return table.astype(object) if table.dtype.kind in "US" else table


def _names(table: Any) -> list[str] | None:
    names = list(getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _labels(y: Any, table: Any) -> np.ndarray:
    if y is None:
        raise ValueError(
            "RobustBoostingClassifier requires y to be passed, but the target y is None."
        )
    labels = column_or_1d(y.numpy(force=True) if torch.is_tensor(y) else y, warn=True)
    if len(labels) != table.shape[0]:
        raise ValueError(
            f"got {counted(table.shape[0], 'row')} but {counted(len(labels), 'label')}."
        )
    missing = pd.isna(labels) | (labels.dtype.kind == "f" and np.isinf(labels))
    if missing.any():
        raise ValueError(
            f"the label of row {missing.argmax()} is missing, NaN or infinity. Remove such rows."
        )
    return labels


def _sample_weights(given: Any, labels: np.ndarray) -> np.ndarray:
    weights = _check_sample_weight(given, labels, dtype=np.float64)
    if (weights < 0).any():
        raise ValueError(f"sample_weight must not be negative, but one is {weights.min():g}.")
    return weights


def _check_size(shape: tuple[int, int], classes: int) -> None:
    rows, columns = shape
    if classes > MAX_CLASSES:
        raise ValueError(
            f"y has {classes:,} classes, above the limit of {MAX_CLASSES:,}. Merge the rare ones."
        )
    most = MAX_CELLS // (columns + 4 * classes)
    if rows > most:
        raise ValueError(
            f"with {columns:,} columns and {classes:,} classes the limit is {most:,} rows, but X "
            f"has {rows:,}. Fit on a sample."
        )
