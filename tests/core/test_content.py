import copy

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC
from torch import nn
from xgboost import XGBClassifier

from lightning_robust import EstimatorModule, HistogramModule, KNNModule, Threat, verify
from lightning_robust.core.content import content_fingerprint

X = np.random.default_rng(0).random((60, 3))
Y = (X[:, 0] > 0.5).astype(int)
MODELS = {
    "forest": lambda: RandomForestClassifier(3, random_state=0),
    "histogram boosting": lambda: HistGradientBoostingClassifier(max_iter=2, random_state=0),
    "XGBoost": lambda: XGBClassifier(n_estimators=2),
    "LightGBM": lambda: LGBMClassifier(n_estimators=2, verbose=-1),
    "k-NN": KNeighborsClassifier,
    "a lambda": lambda: make_pipeline(FunctionTransformer(lambda x: x + 1), SVC(random_state=0)),
    "our k-NN": KNNModule,
    "our histogram": HistogramModule,
    "our estimator": lambda: EstimatorModule(KNeighborsClassifier()),
}


@pytest.mark.filterwarnings("ignore::lightning_robust.NoProofWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_known_again_after_use_and_after_the_same_fit_but_not_after_another(name):
    model = MODELS[name]().fit(X, Y)
    before = content_fingerprint(model)
    verify(model, X[:4], Y[:4], Threat("linf", 0.01), time_budget=0)
    assert content_fingerprint(model) == before == content_fingerprint(MODELS[name]().fit(X, Y))
    assert content_fingerprint(MODELS[name]().fit(X, 1 - Y)) != before


def network(source="x", **names):
    """A class as it would be after its author edited the script."""
    names |= {"nn": nn, "__name__": "script"}
    exec(f"class Net(nn.Linear):\n def forward(self, x): return super().forward({source})", names)
    torch.manual_seed(0)
    return names["Net"](3, 2)


def test_a_network_is_known_by_its_code_its_constants_and_its_hooks_too():
    hooked, scaled, nudged = network(), network(), network()
    hooked.register_forward_hook(lambda module, x, output: -output)
    scaled._scale = 2
    nudged.bias.data[0] += 1e-6
    others = [network("2 * x"), network("3 * x"), network("K * x", K=2), network("K * x", K=3)]
    others += [network(), hooked, scaled, nudged, network().double()]
    assert len(set(map(content_fingerprint, others))) == len(others)
    assert content_fingerprint(network().eval()) == content_fingerprint(network())


def test_a_table_is_known_by_its_values_names_types_and_container():
    frame = pd.DataFrame(X, columns=list("abc"))
    tables = [X, X[::-1], X.astype("float32"), sparse.csr_matrix(X), frame, frame[list("bac")]]
    tables += [frame.rename(columns=str.upper), frame.astype("Float64"), polars.from_pandas(frame)]
    prints = list(map(content_fingerprint, tables))
    assert len(set(prints)) == len(tables)
    assert prints == [content_fingerprint(copy.deepcopy(table)) for table in tables]
