"""Answers that come from a model's own `predict` and its library's own list of thresholds."""

import itertools

import numpy as np
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from scipy.optimize import Bounds, LinearConstraint, milp
from sklearn import ensemble
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
ENSEMBLES = {
    "tree": lambda **more: DecisionTreeClassifier(max_depth=5, random_state=0, **more),
    "forest": lambda **more: ensemble.RandomForestClassifier(6, random_state=0, **more),
    "extra trees": lambda **more: ensemble.ExtraTreesClassifier(
        4, max_depth=3, random_state=0, **more
    ),
    "boosting": lambda **more: ensemble.GradientBoostingClassifier(
        n_estimators=6, learning_rate=0.5, random_state=0, **more
    ),
    "histogram boosting": lambda **more: ensemble.HistGradientBoostingClassifier(
        max_iter=6, learning_rate=0.5, min_samples_leaf=3, max_depth=4, random_state=0, **more
    ),
    "xgboost": lambda **more: XGBClassifier(
        **{"n_estimators": 6, "max_depth": 4, "n_jobs": 1} | more
    ),
    "lightgbm": lambda **more: LGBMClassifier(
        **{"n_estimators": 6, "num_leaves": 8, "learning_rate": 0.5} | more,
        min_child_samples=3,
        n_jobs=1,
        verbose=-1,
    ),
}


def catboost(kind=CatBoostClassifier, **more):
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    return kind(**quiet | {"iterations": 8, "depth": 3, "learning_rate": 0.6} | more)


def whole_numbers(seed, classes=2, rows=150, columns=3):
    """Values from -2 to 3, so that radii of 0.5 and 1 end exactly on thresholds."""
    generator = np.random.default_rng(seed)
    x = generator.integers(-2, 4, (rows, columns)).astype(float)
    scores = x @ generator.normal(size=(columns, classes)) + generator.normal(size=(rows, classes))
    y = scores.argmax(axis=1)
    y[:classes] = range(classes)
    return x, y


def thresholds(model):
    """For each feature, the values that its library says are tested."""
    if isinstance(model, XGBClassifier):
        nodes = model.get_booster().trees_to_dataframe().dropna(subset="Split")
        pairs = zip(nodes.Feature.str[1:].astype(int), nodes.Split, strict=True)
    elif isinstance(model, LGBMClassifier):
        nodes = model.booster_.trees_to_dataframe().dropna(subset="threshold")
        pairs = zip(nodes.split_feature.str[7:].astype(int), nodes.threshold, strict=True)
    elif isinstance(model, ensemble.HistGradientBoostingClassifier):
        nodes = np.concatenate([tree.nodes for trees in model._predictors for tree in trees])
        pairs = nodes[nodes["is_leaf"] == 0][["feature_idx", "num_threshold"]].tolist()
    else:
        trees = [tree.tree_ for tree in np.ravel(getattr(model, "estimators_", [model]))]
        pairs = [pair for tree in trees for pair in zip(tree.feature, tree.threshold, strict=True)]
    pairs = [(feature, value) for feature, value in pairs if abs(value) < 1e30]
    return [np.unique([v for f, v in pairs if f == at]) for at in range(model.n_features_in_)]


def nearest_errors(model, x, y, cuts, radius, norm="linf"):
    """The distance to an error within the box of this radius, at most 2e-6 too far, or inf."""
    grids = []
    for row in x:
        axes = []
        for value, tested in zip(row, cuts, strict=True):
            near = np.concatenate([[value], tested, tested + np.sign(tested - value) * 1e-6])
            near = np.append(near, [value - 1e-6, value + 1e-6] if value in tested else [])
            axes.append(np.unique(near.clip(value - radius, value + radius)))
        grids.append(np.array(list(itertools.product(*axes))))
    labels = np.split(model.predict(np.concatenate(grids)), np.cumsum([*map(len, grids)])[:-1])
    return np.array(
        [
            np.linalg.norm(np.nan_to_num(grid - row), ORDERS[norm], axis=1).min(
                where=found != label, initial=np.inf
            )
            for grid, found, row, label in zip(grids, labels, x, y, strict=True)
        ]
    )


def milp_radius(forest, row, label, norm):
    """Kantchelian et al.'s program for a forest of two classes, in which ties do not occur."""
    cuts = thresholds(forest)
    starts = np.cumsum([0, *map(len, cuts)])
    trees = [tree.tree_ for tree in forest.estimators_]
    offsets = starts[-1] + np.cumsum([0, *(tree.node_count for tree in trees)])
    # The variables: "x is at most this threshold", "x passes this node", and the L∞ distance.
    count, rules = offsets[-1] + 1, []

    def require(terms, low, high):
        line = np.zeros(count)
        line[list(terms)] = list(terms.values())
        rules.append((line, low, high))

    lead = {}
    for tree, first in zip(trees, offsets, strict=False):
        require({first: 1}, 1, 1)
        for node, feature in enumerate(tree.feature):
            if feature < 0:
                lead[first + node] = tree.value[node, 0, 1 - label] - tree.value[node, 0, label]
                continue
            left, right = first + tree.children_left[node], first + tree.children_right[node]
            test = starts[feature] + np.searchsorted(cuts[feature], tree.threshold[node])
            require({first + node: -1, left: 1, right: 1}, 0, 0)
            require({left: 1, test: -1}, -np.inf, 0)
            require({right: 1, test: 1}, -np.inf, 1)
    require(lead, 0, np.inf)
    costs, constant, power = np.zeros(count), 0, 2 if norm == "l2" else 1
    for value, tested, first in zip(row, cuts, starts, strict=False):
        for at in range(first, first + len(tested) - 1):
            require({at: 1, at + 1: -1}, -np.inf, 0)
        ends = np.concatenate([[-np.inf], tested, [np.inf]])
        moves = np.abs(np.clip(value, ends[:-1], ends[1:]) - value) ** power
        steps = dict(enumerate(-np.diff(moves), first))
        require(steps | {count - 1: -1}, -np.inf, -moves[-1])
        costs[list(steps)], constant = list(steps.values()), constant + moves[-1]
    if norm == "linf":
        costs, constant = np.eye(count)[-1], 0
    lines, low, high = zip(*rules, strict=True)
    best = milp(
        costs,
        constraints=LinearConstraint(np.array(lines), low, high),
        integrality=np.arange(count) < starts[-1],
        bounds=Bounds(0, np.append(np.ones(count - 1), np.inf)),
        options={"mip_rel_gap": 0},
    )
    return (best.fun + constant) ** (1 / power)


def check_verdicts(verdicts, model, x, y, broken=None):
    """Witnesses fool the model, and the verdicts are those of the oracle, if there is one."""
    refuted = verdicts.refuted.numpy()
    assert ((model.predict(verdicts.witness) != np.asarray(y)) == refuted).all()
    if broken is not None:
        assert refuted.tolist() == broken.tolist()
        assert verdicts.proved.tolist() == (~broken).tolist()
    if verdicts.threat.is_ball and isinstance(x, np.ndarray):
        change = np.nan_to_num(verdicts.witness.astype(float) - x)
        lengths = np.linalg.norm(change, ORDERS[verdicts.threat.norm], axis=1)
        assert (lengths <= verdicts.threat.radius * (1 + 1e-12)).all()
