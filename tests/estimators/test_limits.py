"""What the models on tables do at their limits of size."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import NoProofWarning, Threat, robust_radii, verify
from lightning_robust.estimators import catboost_splits, cells, pieces
from lightning_robust.threat import columns, switches
from tests.estimators.oracles import catboost

NUMBERS = np.arange(60.0)[:, None]
LABELS = NUMBERS[:, 0] % 7 > 3
WHOLE = Threat.from_budgets({0: {"change": 1, "integer": True}})


def weekday_model():
    weekday = FunctionTransformer(lambda days: days % 7)
    return make_pipeline(weekday, DecisionTreeClassifier()).fit(NUMBERS, LABELS)


def test_a_lookup_in_several_tables_gives_the_exact_answer(monkeypatch):
    monkeypatch.setattr(pieces, "TABLE_VALUES", 9)
    found = verify(weekday_model(), NUMBERS, LABELS, WHOLE)
    assert found.proved.tolist() == np.isin(NUMBERS[:, 0] % 7, [1, 2, 5]).tolist()


def test_a_lookup_of_too_many_features_is_refused(monkeypatch):
    monkeypatch.setattr(pieces, "MAX_FEATURE_CELLS", 50)
    with pytest.warns(NoProofWarning, match="of each of 62 values of column 0"):
        verify(weekday_model(), NUMBERS, LABELS, WHOLE)


def test_too_many_categories_are_refused_by_their_column():
    threat = Threat.from_budgets({0: {"one_of": list(range(cells.MAX_CATEGORIES + 1))}})
    model = DecisionTreeClassifier().fit(NUMBERS, LABELS)
    with pytest.warns(NoProofWarning, match="column 0 may switch among more than 2,048"):
        verify(model, NUMBERS[:2], LABELS[:2], threat)


def test_too_many_dummies_are_refused(monkeypatch):
    monkeypatch.setattr(switches, "MAX_DUMMIES", 2)
    model = LogisticRegression().fit(np.eye(3), [0, 1, 1])
    with pytest.raises(ValueError, match="'kind' has 3 columns, above the limit of 2"):
        verify(model, np.eye(3), [0, 1, 1], Threat.from_budgets({"kind": {"one_hot": [0, 1, 2]}}))


def test_catboost_is_not_asked_about_too_many_combinations(monkeypatch):
    monkeypatch.setattr(catboost_splits, "MAX_SETTINGS", 6)
    x = pd.DataFrame({"day": np.arange(60) % 7})
    model = catboost(cat_features=["day"], iterations=3).fit(x, LABELS * 1)
    with pytest.warns(NoProofWarning, match="more than 6 combinations of categories"):
        verify(model, x, LABELS * 1, Threat.from_budgets({"day": {"one_of": list(range(7))}}))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array])
def test_sparse_rows_are_measured_a_few_at_a_time(monkeypatch, kind):
    x = kind(sparse.random(25, 4, 0.5, random_state=0))
    y = x.toarray()[:, 0] > 0
    question = LogisticRegression(C=100).fit(x, y), x, y, Threat("linf", 0.1)
    whole = verify(*question), robust_radii(*question)
    monkeypatch.setattr(columns, "SPARSE_CELLS_AT_ONCE", 40)
    assert list(map(len, columns.stretches(x))) == [10, 10, 5]
    verdicts, radii = verify(*question), robust_radii(*question)
    assert 0 < verdicts.proved.sum() < 25
    assert verdicts.proved.tolist() == whole[0].proved.tolist()
    assert type(verdicts.witness) is kind
    np.testing.assert_allclose(verdicts.witness.toarray(), whole[0].witness.toarray())
    np.testing.assert_allclose(radii.lower, whole[1].lower)
