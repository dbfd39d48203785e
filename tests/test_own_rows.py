"""Kinds of model × dtypes × containers × entry points, against the model's own `predict`.

The columns hold small whole numbers, and two of them may move by 1, so that every row that the
threat allows can be listed. A scaler's rounding then decides on which side of a threshold it falls.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lightning_robust as lr
from tests.callbacks.users import Classifier, loader, trainer
from tests.estimators.oracles import ENSEMBLES, catboost
from tests.estimators.wrapped import WRAPPED
from tests.networks.verification.oracles import relu_network

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.NoProofWarning")

NAMES = ["age", "debts", "years"]
STEPS = [(age, debts, 0) for age, debts in itertools.product((-1, 0, 1), repeat=2)]
ESTIMATORS = {
    **ENSEMBLES,
    "logistic": LogisticRegression,
    "perceptron": lambda: MLPClassifier([4], solver="lbfgs", max_iter=30, random_state=0),
    "k-NN": lambda: KNeighborsClassifier(3),
}
KINDS = [*ESTIMATORS, "network"]
EXACT = [*ENSEMBLES, "logistic", "catboost", *WRAPPED]
TAKE_MISSING = ["tree", "forest", "histogram boosting", "xgboost", "lightgbm", "catboost"]
DTYPES = {
    "float64": ["float64"] * 3,
    "float32": ["float32"] * 3,
    "int16": ["int16"] * 3,
    "downcast": ["int16", "float32", "int8"],
}
CONTAINERS = ["array", "tensor", "sparse", "pandas", "reordered pandas", "polars"]


@dataclass
class Case:
    kind: str
    dtypes: str
    container: str
    seed: int

    def __post_init__(self):
        generator = np.random.default_rng(self.seed)
        # Zeros are common, which are absent from sparse rows.
        values = generator.integers((18, -2, 0), (60, 6, 40), (170, 3)).astype(float)
        values = generator.permutation(np.unique(values, axis=0))
        scores = (values - values.mean(0)) / values.std(0) @ generator.normal(size=(3, 2))
        labels = (scores + generator.normal(0, 0.4, scores.shape)).argmax(1)
        labels[:2] = 0, 1
        if self.kind in TAKE_MISSING and self.dtypes[0] == "f" and self.container != "sparse":
            values[::7, 1] = np.nan
        self.train, self.values, self.y = (values[30:], labels[30:]), values[:30], labels[:30]
        self.x = self.table(self.values)
        columns = NAMES if "pandas" in self.container or self.container == "polars" else range(3)
        budget = {"change": 1, "integer": True}
        self.threat = lr.Threat.from_budgets(dict.fromkeys(columns[:2], budget))

    def table(self, values, fitting=False):
        frame = pd.DataFrame(values, columns=NAMES)
        frame = frame.astype(dict(zip(NAMES, DTYPES[self.dtypes], strict=True)))
        return {
            "array": frame.to_numpy,
            "tensor": lambda: torch.tensor(frame.to_numpy()),
            "sparse": lambda: sparse.csr_matrix(frame.to_numpy()),
            "pandas": lambda: frame,
            "reordered pandas": lambda: frame if fitting else frame[NAMES[::-1]],
            "polars": lambda: polars.from_pandas(frame),
        }[self.container]()

    @cached_property
    def model(self):
        if self.kind == "network":
            net = relu_network(self.seed, 3, 6, 2).to(getattr(torch, self.dtypes))
            with torch.no_grad():
                net[-1].bias -= net(torch.tensor(self.values).to(net[0].weight)).median(0).values
                net[-1].bias[0] += 0.01
            return net
        step = StandardScaler(with_mean=self.container != "sparse")
        if self.container == "reordered pandas":
            step = make_column_transformer((step, NAMES[:2]), remainder="passthrough")
        model = (ESTIMATORS | WRAPPED | {"catboost": catboost})[self.kind]()
        bare = self.seed % 3 == 0 and self.container in ("array", "sparse", "pandas")
        model = model if bare else make_pipeline(step, model)
        return model.fit(self.table(self.train[0], fitting=True), self.train[1])

    def predict(self, table):
        if self.kind == "network":
            return self.model(torch.as_tensor(np.array(table))).argmax(1).numpy()
        return np.asarray(self.model.predict(table))

    @cached_property
    def astute(self):
        answers = [self.predict(self.table(self.values + step)) for step in STEPS]
        return (np.array(answers) == self.y).all(0)

    def check(self, proved, refuted):
        proved, refuted = np.asarray(proved), np.asarray(refuted)
        assert not (proved & ~self.astute).any()
        assert not (refuted & self.astute).any()
        assert (proved | refuted).mean() >= (1 if self.kind in EXACT else 0.5)


def usable(kind, dtypes, container):
    if kind == "network":
        return dtypes[0] == "f" and container in ("array", "tensor", "pandas", "polars")
    mixed_allowed = "pandas" in container or container == "polars"
    # These two libraries take no sparse rows, or none of integers.
    no_sparse = kind == "histogram boosting" or (kind == "lightgbm" and dtypes == "int16")
    return (mixed_allowed or dtypes != "downcast") and not (container == "sparse" and no_sparse)


CASES = [each for each in itertools.product(KINDS, DTYPES, CONTAINERS) if usable(*each)]
# A wrapper only passes rows on, so one case each will do.
SPREAD = itertools.cycle(
    [
        ("float32", "array"),
        ("downcast", "pandas"),
        ("float64", "reordered pandas"),
        ("int16", "array"),
        ("float32", "pandas"),
    ]
)
CASES += [(kind, *rows) for kind, rows in zip(WRAPPED, SPREAD, strict=False)]
CASES += [("catboost", *each) for each in zip(itertools.cycle(DTYPES), CONTAINERS, strict=False)]


def cases(keep=lambda case: True, every=1):
    """Each has a seed of its own. The quick tier takes a spread of them."""
    chosen = [(*case, seed) for seed, case in enumerate(CASES) if keep(case)][::every]
    return pytest.mark.parametrize(
        "given",
        [
            pytest.param(case, id=", ".join(case[:3]), marks=[pytest.mark.slow] * (at % 7 > 0))
            for at, case in enumerate(chosen)
        ],
    )


@pytest.mark.slow
@cases()
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_verdicts_radii_and_certificates(given):
    case = Case(*given)
    question = (case.model, case.x, case.y, case.threat)
    verdicts = lr.verify(*question)
    case.check(verdicts.proved, verdicts.refuted)
    assert (verdicts.correct.numpy() == (case.predict(case.x) == case.y)).all()
    assert ((case.predict(verdicts.witness) != case.y) == verdicts.refuted.numpy()).all()

    radii = lr.robust_radii(*question, tolerance=0.5)
    case.check(radii.proved(1), radii.refuted(1))

    certificate = lr.certify_network(case.model, (case.x, case.y), case.threat)
    assert 1 - case.astute.mean() - 1e-9 <= certificate.empirical <= 1 - verdicts.lower + 1e-9


@cases(lambda case: case[2] == "tensor" and case[1][0] == "f")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_callback(given):
    case = Case(*given)
    if case.kind == "network":
        module = Classifier(case.model)
    else:
        module = lr.EstimatorModule(case.model).fit(case.table(case.train[0]), case.train[1])
    callback = lr.AttackCallback(case.threat, verify=True)
    trainer(callback).test(
        module, loader(case.x, torch.tensor(case.y), batch_size=16), verbose=False
    )
    case.check(callback.verdicts.proved, callback.verdicts.refuted)


@pytest.mark.slow
@cases(lambda case: case[0] in EXACT and case[2] in ("pandas", "reordered pandas", "polars"), 7)
def test_the_audit(given):
    case = Case(*given)
    if case.container == "polars":
        table = case.x.with_columns(label=case.y)
    else:
        table = case.x.assign(label=case.y)
    budgets = {name: {"change": 1, "integer": True} for name in NAMES[:2]}
    lr.audit(table, "label", model=case.model, threat=budgets).save("report")
    found = pd.read_json("report/report.json", typ="series")["models"]["model"]
    assert (
        found["astuteness_lower"] == found["astuteness_upper"] == pytest.approx(case.astute.mean())
    )
    assert found["accuracy"] == pytest.approx((case.predict(case.x) == case.y).mean())
