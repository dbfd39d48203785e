"""Pipeline steps and groups of dummies, against enumeration through the model's own `predict`."""

import itertools

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier

from lightning_robust import EstimatorModule, Threat, certify_network, robust_radii, verify
from lightning_robust.core.errors import NoProofWarning
from lightning_robust.estimators import preprocessing

pytestmark = [
    pytest.mark.filterwarnings("error::lightning_robust.core.errors.NoProofWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
HOMES = ["free", "own", "rent"]
TESTED = 48
EXACT = {
    "linear": lambda: LogisticRegression(max_iter=30),
    "forest": lambda: RandomForestClassifier(4, max_depth=5, random_state=0),
}
OTHERS = {
    "xgboost": lambda: XGBClassifier(n_estimators=5, max_depth=4, n_jobs=1),
    "lightgbm": lambda: LGBMClassifier(n_estimators=5, min_child_samples=3, n_jobs=1, verbose=-1),
    "neighbours": lambda: KNeighborsClassifier(3),
    "perceptron": lambda: MLPClassifier(4, solver="lbfgs", max_iter=40, random_state=0),
}


class WeightOfEvidence(TransformerMixin, BaseEstimator):
    """A user's own lookup, of which we can read nothing."""

    def fit(self, x, y):
        columns = np.asarray(x, dtype=object).T
        self.shares_ = [pd.Series(np.asarray(y)).groupby(each).mean().to_dict() for each in columns]
        return self

    def transform(self, x):
        columns = zip(self.shares_, np.asarray(x, dtype=object).T, strict=True)
        shares = np.array([[known.get(v, 0.5) for v in each] for known, each in columns]).T
        return np.log((shares + 0.05) / (1.05 - shares))


def bins(encode, count=6):
    return pre.KBinsDiscretizer(count, encode=encode, strategy="uniform")


def function(func, **settings):
    return pre.FunctionTransformer(func, kw_args=settings)


def loans(seed=0, rows=200):
    generator = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "amount": generator.uniform(2, 30, rows).round(1),
            "age": generator.integers(20, 60, rows),
            "home": generator.choice(HOMES, rows),
            "job": generator.choice(["clerk", "cook"], rows),
            "debt": generator.normal(size=rows),
            "note": generator.choice(["pays late", "pays early", "new client"], rows),
        }
    )
    score = np.log(x.amount) * 2 + np.sin(x.amount / 3) + np.cos(x.age / 5) + (x.home == "own") / 2
    score += (x.job == "cook") / 3 + x.debt / 2 + generator.normal(0, 0.3, rows)
    return x, (score > score.median()).to_numpy().astype(int)


def pipeline(final, *branches):
    return make_pipeline(make_column_transformer(*branches), final)


def nearest_errors(model, x, y, moves):
    """Each row's least radius of an error. `moves` gives (column, values, radii) for a row."""
    tables = []
    radii = []
    for at in range(len(x)):
        columns, values, costs = zip(*moves(x.iloc[at]), strict=True)
        chosen = np.indices([len(each) for each in values]).reshape(len(values), -1)
        table = x.iloc[[at] * chosen.shape[1]].copy()
        for column, options, picks in zip(columns, values, chosen, strict=True):
            table[column] = np.asarray(options)[picks]
        tables.append(table.astype(x.dtypes))
        radii.append(np.max([np.asarray(c)[p] for c, p in zip(costs, chosen, strict=True)], axis=0))
    answers = np.split(model.predict(pd.concat(tables)), np.cumsum([*map(len, tables)])[:-1])
    found = zip(radii, answers, y, strict=True)
    return np.array([r.min(where=a != label, initial=np.inf) for r, a, label in found])


def steps(row, column, size, count):
    shares = np.linspace(-1, 1, 2 * count + 1)
    values = row[column] + size * shares
    return column, values.round() if size == count else values, np.abs(shares)


def switch(row, column, options):
    return column, options, [float(option != row[column]) for option in options]


def check(model, x, y, threat, moves, exact=True, grid=None):
    """Verdicts must be those of enumeration, and so must radii, up to a `grid` of that width."""
    model.fit(x, y)
    x = x[:TESTED]
    y = y[:TESTED]
    nearest = nearest_errors(model, x, y, moves)
    verdicts = verify(model, x, y, threat)
    proved = verdicts.proved.numpy()
    refuted = verdicts.refuted.numpy()
    assert ((model.predict(verdicts.witness) != y) == refuted).all()
    assert not proved[nearest <= 1].any()
    assert 0 < proved.sum() < verdicts.correct.sum()
    if exact:
        assert refuted.tolist() == (nearest <= 1).tolist() == (~proved).tolist()
    if grid is not None:
        radii = robust_radii(model, x, y, threat)
        lower = radii.lower.numpy()[refuted]
        assert (lower <= nearest[refuted] + 1e-9).all()
        assert (lower >= nearest[refuted] - grid - 1e-6).all()
        np.testing.assert_allclose(radii.upper.numpy()[refuted], lower, atol=1e-5)
    return verdicts


ON_FRACTIONS = {
    "log1p": lambda: make_pipeline(function(np.log1p), pre.StandardScaler()),
    "clip": lambda: function(np.clip, a_min=5, a_max=20),
    "clipped scaler": lambda: pre.MinMaxScaler(clip=True),
    "quantiles": lambda: pre.QuantileTransformer(n_quantiles=20, output_distribution="normal"),
    "power": pre.PowerTransformer,
    "ordinal bins": lambda: bins("ordinal"),
    "sparse bins": lambda: make_pipeline(function(np.sqrt), bins("onehot")),
    "dense bins": lambda: bins("onehot-dense").set_output(transform="pandas"),
    "binarizer": lambda: pre.Binarizer(threshold=14),
    "scorecard": lambda: make_pipeline(bins("ordinal"), WeightOfEvidence()),
    "target bins": lambda: make_pipeline(bins("ordinal"), pre.TargetEncoder(cv=2)),
    "bins and line": lambda: make_union(bins("onehot-dense"), pre.StandardScaler()),
}


@pytest.mark.slow
@pytest.mark.parametrize("final", EXACT)
@pytest.mark.parametrize("step", ON_FRACTIONS)
def test_a_step_on_a_column_of_fractions_is_exact(step, final):
    x, y = loans()
    model = pipeline(EXACT[final](), (ON_FRACTIONS[step](), ["amount"]), ("passthrough", ["debt"]))
    threat = Threat.from_budgets({"amount": 1.93})
    check(model, x, y, threat, lambda row: [steps(row, "amount", 1.93, 50)], grid=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("final", EXACT)
@pytest.mark.parametrize(
    "step", [function(lambda x: np.cos(x / 5)), pre.SplineTransformer(), pre.PolynomialFeatures(3)]
)
def test_any_step_on_whole_numbers_is_exact(step, final):
    x, y = loans(1)
    age = make_pipeline(step, pre.StandardScaler())
    model = pipeline(EXACT[final](), (age, ["age"]), (pre.StandardScaler(), ["amount"]))
    threat = Threat.from_budgets({"age": 4})
    verdicts = check(model, x, y, threat, lambda row: [steps(row, "age", 4, 4)], grid=0)
    assert verdicts.threat.title == "budgets (age ±4, integer)"


def all_moves(row):
    numbers = [steps(row, "amount", 1.03, 12), steps(row, "age", 1, 1)]
    return [*numbers, switch(row, "home", HOMES), switch(row, "job", ["clerk", "cook"])]


ALL_BUDGETS = {
    "amount": 1.03,
    "age": 1,
    "home": {"one_of": HOMES},
    "job": {"one_of": ["clerk", "cook"]},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "final", [*EXACT, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_a_whole_scorecard_with_gaps_and_fixed_text(final):
    x, y = loans(2)
    x["debt2"] = x.debt**2
    x["amount"] = x.amount.astype("float32").mask(x.index % 7 == 0)
    model = pipeline(
        (EXACT | OTHERS)[final](),
        (make_pipeline(function(np.log1p), SimpleImputer(add_indicator=True)), ["amount"]),
        (make_pipeline(SimpleImputer(), bins("onehot-dense")), ["amount"]),
        (bins("onehot"), ["age"]),
        (WeightOfEvidence(), ["home", "job"]),
        (make_union(PCA(1), pre.Normalizer()), ["debt", "debt2"]),
        (TfidfVectorizer(), "note"),
    )
    exact = final not in ("neighbours", "perceptron")
    check(model, x, y, Threat.from_budgets(ALL_BUDGETS), all_moves, exact)


def test_trees_may_read_bins_as_categories():
    x, y = loans(3)
    final = HistGradientBoostingClassifier(max_iter=4, categorical_features=[0], learning_rate=1)
    model = pipeline(final, (bins("ordinal", 9), ["amount"]), ("passthrough", ["debt"]))
    threat = Threat.from_budgets({"amount": 3.03})
    check(model, x, y, threat, lambda row: [steps(row, "amount", 3.03, 100)], grid=0.01)


@pytest.mark.parametrize("final", EXACT)
def test_category_encoders_pass_the_other_columns_on(final):
    encoders = pytest.importorskip("category_encoders")
    x, y = loans(4)
    lookups = encoders.WOEEncoder(cols=["home"]), encoders.BinaryEncoder(cols=["job", "note"])
    model = make_pipeline(*lookups, pre.StandardScaler(), EXACT[final]())
    check(model, x, y, Threat.from_budgets(ALL_BUDGETS), all_moves)


def test_an_unknown_step_on_the_whole_table_is_a_lookup_if_only_categories_switch():
    x, y = loans(5)
    y = y & (x.job == "cook").to_numpy()
    model = make_pipeline(WeightOfEvidence(), LogisticRegression())
    threat = Threat.from_budgets({"job": ALL_BUDGETS["job"]})
    check(
        model,
        x[["age", "home", "job"]],
        y,
        threat,
        lambda row: all_moves(row.reindex(x.columns))[3:],
    )


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_curves_that_pull_both_ways_keep_a_sound_and_narrow_bracket(norm):
    x, y = loans(6)
    x = x[["amount", "debt"]]
    curves = make_union(function(np.log1p), function(np.sqrt), "passthrough")
    final = LogisticRegression(C=1e4, max_iter=200)
    model = pipeline(final, (curves, ["amount"]), ("passthrough", ["debt"])).fit(x, y)
    assert model[-1].coef_[0, :3].min() < 0 < model[-1].coef_[0, :3].max()
    radii = robust_radii(model, x[:TESTED], y[:TESTED], Threat(norm, 1.5))
    moves = np.array(list(itertools.product(np.linspace(-1.5, 1.5, 61), repeat=2)))
    lengths = np.linalg.norm(moves, {"linf": np.inf, "l2": 2}[norm], axis=1)
    points = pd.DataFrame((x.to_numpy()[:TESTED, None] + moves).reshape(-1, 2), columns=x.columns)
    wrong = model.predict(points).reshape(TESTED, -1) != y[:TESTED, None]
    nearest = np.where(wrong, lengths, np.inf).min(axis=1)
    lower = radii.lower.numpy()
    assert (lower <= nearest).all()
    assert (lower >= np.minimum(nearest, 1.5) * (0.9 if norm == "linf" else 0.6) - 0.08).all()


@pytest.mark.slow
@pytest.mark.parametrize("final", [*EXACT, *OTHERS, "attack"])
@pytest.mark.parametrize(("dtype", "drop_first"), [(bool, False), ("float32", True)])
def test_a_group_of_dummies_switches_among_its_categories(final, dtype, drop_first):
    x, y = loans(7)
    x = pd.get_dummies(x[["amount", "home", "debt"]], dtype=dtype, drop_first=drop_first)
    x["amount"] /= 8
    names = list(x.columns[2:])
    options = np.unique(x[names].to_numpy(), axis=0)
    threat = Threat.from_budgets({"home": {"one_hot": names, "drop_first": drop_first}})

    def moves(row):
        return [(names, options, (options != row[names].to_numpy()).any(axis=1) * 1.0)]

    y = y | x.home_own.to_numpy().astype(bool) & (x.debt.to_numpy() > -0.5)
    if final == "attack":
        model = GaussianNB().fit(x, y)
        with pytest.warns(NoProofWarning):
            verdicts = verify(model, x[:TESTED], y[:TESTED], threat)
        nearest = nearest_errors(model, x[:TESTED], y[:TESTED], moves)
        assert verdicts.refuted.tolist() == (nearest <= 1).tolist()
    else:
        model = (EXACT | OTHERS)[final]()
        verdicts = check(model, x, y, threat, moves, grid=0 if final in EXACT else None)
    assert {*map(tuple, verdicts.witness[names].to_numpy())} <= {*map(tuple, options)}


def pairs(x):
    return pd.DataFrame({"both": (x.home == "own") & (x.job == "cook")})


@pytest.mark.parametrize("final", EXACT)
@pytest.mark.parametrize(
    ("step", "columns", "message"),
    [
        (function(np.sin), ["amount"], r"'amount' through its FunctionTransformer\(sin\).*integer"),
        (function(lambda x: np.log1p(x)), ["amount", "debt2"], r"'amount'.*np.log1p itself"),
        (PCA(1), ["debt", "amount"], "'amount' through its PCA, which may mix"),
        (function(pairs), ["home", "job"], r"'home' through its FunctionTransformer\(pairs\)"),
        (function(lambda x: x - x.mean()), ["debt"], "other features alone than in a batch"),
    ],
)
def test_a_step_that_stops_the_proof_is_named(step, columns, message, final):
    x, y = loans()
    x["debt2"] = x.debt**2
    model = pipeline(EXACT[final](), (step, columns), ("passthrough", ["age"])).fit(x, y)
    with pytest.warns(NoProofWarning, match=message):
        verdicts = verify(model, x[:8], y[:8], Threat.from_budgets(ALL_BUDGETS), time_budget=0.3)
    assert not verdicts.proved.any()


def test_a_threat_that_leaves_a_logarithm_s_domain_is_named():
    x, y = loans()
    threat = Threat.from_budgets({"amount": 40})
    model = pipeline(LogisticRegression(), (function(np.log1p), ["amount"])).fit(x, y)
    with pytest.raises(ValueError, match=r"'amount' reach -\d.*log1p.*a min"):
        verify(model, x, y, threat)
    # An imputer gives the model an answer there, but not one that rises with the column.
    hidden = make_pipeline(function(np.log1p), SimpleImputer())
    model = pipeline(LogisticRegression(), (hidden, ["amount"])).fit(x, y)
    with pytest.warns(NoProofWarning, match="log1p"), np.errstate(invalid="ignore"):
        assert not verify(model, x[:4], y[:4], threat).proved.any()


def test_trees_follow_a_curve_that_falls_by_a_last_digit(monkeypatch):
    def rounded_badly(x):
        return x + 1 - 2 * (x % 2)  # It swaps each pair of neighbouring whole numbers.

    monkeypatch.setattr(preprocessing, "_RISING", (rounded_badly,))
    x, y = loans(1)
    branches = (function(rounded_badly), ["age"]), ("passthrough", ["amount"])
    model = pipeline(EXACT["forest"](), *branches)
    check(model, x, y, Threat.from_budgets({"age": 3}), lambda r: [steps(r, "age", 3, 3)], grid=0)


@pytest.mark.parametrize("final", EXACT)
def test_the_check_of_the_copy_catches_a_step_that_we_misread(final, monkeypatch):
    monkeypatch.setattr(preprocessing, "_RISING", (np.sin,))
    x, y = loans()
    model = pipeline(EXACT[final](), (function(np.sin), ["amount"]), ("passthrough", ["debt"]))
    with pytest.warns(NoProofWarning, match="our copy"):
        verdicts = verify(model.fit(x, y), x[:16], y[:16], Threat.from_budgets({"amount": 1}))
    assert not verdicts.proved.any()


def test_a_certificate_and_a_checkpoint_keep_groups_and_whole_numbers(tmp_path):
    x, y = loans(rows=300)
    x = pd.get_dummies(x[["amount", "age", "home"]], drop_first=True)
    budgets = {"home": {"one_hot": x.columns[2:], "drop_first": True}}
    threat = Threat.from_budgets(budgets | {"age": 1.5})
    module = EstimatorModule(LogisticRegression(), prune=threat).fit(x[:200], y[:200])
    module.save(tmp_path / "model.ckpt")
    loaded = EstimatorModule.load_from_checkpoint(tmp_path / "model.ckpt")
    assert Threat(**loaded.hparams["prune"]) == threat
    certificate = certify_network(loaded, (x[200:], y[200:]), threat)
    stated = Threat.from_budgets(budgets | {"age": {"change": 1.5, "integer": True}})
    assert certificate.threat == stated
    assert verify(loaded, x[200:], y[200:], threat).threat == stated
