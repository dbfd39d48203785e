import numpy as np
import pandas as pd
import polars
import pytest
import torch
from scipy import sparse

from lightning_robust import (
    HistogramModule,
    KernelModule,
    KNNModule,
    Threat,
    prune,
    robust_radii,
    verify,
)
from lightning_robust.core.content import content_fingerprint
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.errors import ContradictionError, NoProofWarning
from lightning_robust.neighbors.radii import dispatch
from lightning_robust.search.model import Search
from tests.neighbors.oracles import ORDERS, sample

MODELS = {
    "1-NN": KNNModule,
    "3-NN": lambda: KNNModule(3),
    "kernel": lambda: KernelModule(0.1),
    "histogram": lambda: HistogramModule(4),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("norm", ORDERS)
def test_verdicts_and_capped_radii_agree_with_the_full_radii(name, norm):
    points, labels, x = sample(0, 40, 2, queries=8)
    module, x = MODELS[name]().fit(points, labels), torch.tensor(x).float()[:, None]
    y, bounds = module.predict(x), ([0, -1], [1, 2])
    y[0] = 1 - y[0]
    full = module.robust_radii(x, y, norm, bounds)
    threat = Threat(norm, full.upper.quantile(0.5).item(), bounds)
    verdicts = module.as_robust_model().verdicts(x, y, threat, Search())
    assert torch.equal(verdicts.proved, full.proved(threat.radius))
    assert torch.equal(verdicts.refuted, ~verdicts.proved)
    assert verdicts.correct.tolist() == [False] + [True] * 7
    assert verdicts.witness.shape == x.shape
    assert torch.equal(module.predict(verdicts.witness) != y, verdicts.refuted)
    assert ((verdicts.witness.double() - x).norm(ORDERS[norm], dim=2) <= threat.radius).all()

    capped = module.as_robust_model().radii(x, y, threat, Search())
    assert capped.threat == threat
    assert torch.equal(capped.proved(threat.radius), verdicts.proved)
    assert (capped.upper - capped.lower)[verdicts.refuted].max() <= 1e-4


def test_a_frame_gets_a_frame_as_its_witness():
    x = pd.DataFrame({"a": [0, 4], "b": [0.0, 0.0]}, index=["p", "q"])
    model = KNNModule().fit(x, [0, 1]).as_robust_model()
    witness = model.verdicts(x, [0, 1], Threat("l2", 2.5), Search()).witness
    pd.testing.assert_frame_equal(witness, x.assign(a=2.0), atol=1e-5)


def test_a_witness_below_a_proof_is_an_error(monkeypatch):
    def overclaim(problem, _, rows):
        problem.raise_lower(rows, 0.6, "a wrong rule")
        problem.offer(rows, np.array([[0.55]]))

    monkeypatch.setattr(dispatch, "one_nn_radii", overclaim)
    with pytest.raises(ContradictionError, match=r"a wrong rule.* a point at 0\.55"):
        KNNModule().fit([0, 1], [0, 1]).robust_radii([0], [0])


@pytest.mark.parametrize("kind", [polars.DataFrame, sparse.csr_matrix, sparse.csc_array])
def test_polars_frames_and_sparse_rows_give_what_arrays_do(kind):
    points, labels, x = sample(0, 40, 4, queries=8)
    points[points < 0.3] = x[x < 0.3] = 0
    threat = Threat("linf", 0.1)
    assert torch.equal(prune(kind(points), labels, threat).keep, prune(points, labels, threat).keep)
    plain = KNNModule(prune=threat).fit(points, labels)
    model = KNNModule(prune=threat).fit(kind(points), labels)
    y = plain.predict(x)
    verdicts = verify(model, kind(x), y, threat)
    assert 0 < verdicts.proved.sum() < 8
    assert torch.equal(verdicts.proved, verify(plain, x, y, threat).proved)
    assert type(verdicts.witness) is kind
    assert torch.equal(model.predict(verdicts.witness) != y, ~verdicts.proved)


def shift_the_index(weighting):
    search = weighting.index.search
    weighting.index.search = lambda x, k: search(x + 0.3, k)


def widen_the_kernel(weighting):
    weighting.log_kernel = lambda distances: -((distances / 0.11) ** 2) / 2


def shift_the_cells(weighting):
    locate = weighting.locate
    weighting.locate = lambda x: locate(x + 0.3)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("3-NN", shift_the_index), ("kernel", widen_the_kernel), ("histogram", shift_the_cells)],
)
def test_a_geometry_that_is_not_the_model_proves_nothing(name, fault):
    points, labels, x = sample(0, 60, 2, queries=20)
    model = MODELS[name]().fit(points, labels)
    fault(model._fitted().weighting)
    y = model.predict(x)
    with pytest.warns(NoProofWarning, match="our copy of the"):
        verdicts = verify(model, x, y, Threat("linf", 0.15))
    assert not verdicts.proved.any()
    assert verdicts.refuted.any()
    assert torch.equal(model.predict(verdicts.witness) != y, verdicts.refuted)


def test_a_subclass_that_replaces_predict_is_attacked_as_it_answers():
    class Cautious(KernelModule):
        def predict(self, x):
            return (self(x)[:, 1] > 0.1).long()

    model = Cautious(0.5).fit([0.0, 2.0], [0, 1])
    with pytest.warns(NoProofWarning, match="replaces predict"):
        verdicts = verify(model, torch.zeros(1, 1), [0], Threat("linf", 0.9))
    assert verdicts.refuted.all()
    assert model.predict(verdicts.witness) == 1


class AfterSomeLooks(Deadline):
    """It expires once it has been asked so often, wherever in a method that is."""

    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    @property
    def expired(self):
        self.looks -= 1
        return self.looks < 0


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("d", [2, 5])
def test_a_search_that_is_cut_short_anywhere_leaves_valid_brackets(name, d):
    points, labels, x = sample(2, 60, d, queries=3)
    model = MODELS[name]().fit(points, labels).as_robust_model()
    question = (x, model.predict(x), Threat("linf", 0.5))
    whole = model.radii(*question, Search())
    for looks in (*range(8), 12, 20, 40, 80, 300):
        cut = model.radii(*question, Search(deadline=AfterSomeLooks(looks)))
        assert (cut.lower <= whole.witness_distance).all()
        assert (cut.upper >= whole.lower - 1e-9).all()
        assert looks or not cut.lower.any()


@pytest.mark.parametrize("name", MODELS)
def test_a_resumed_run_works_only_on_open_rows(name):
    points, labels, x = sample(0, 40, 2, queries=6)
    model = MODELS[name]().fit(points, labels)
    unused = content_fingerprint(model)
    question = (model, x, model.predict(x), Threat("linf", 0.5))
    first = robust_radii(*question, resume="run.pt")
    again = robust_radii(*question, resume="run.pt")
    assert content_fingerprint(model) == unused
    assert (first.seconds > 0).all()
    assert "none" not in first.methods
    for field in ("lower", "upper", "seconds"):
        assert torch.equal(getattr(again, field), getattr(first, field))


def test_rows_that_pruning_dropped_are_training_rows_too():
    model = KNNModule(prune=Threat("linf", 0.1)).fit([0.0, 0.1, 0.2, 1.0], [0, 1, 0, 1])
    assert model.pruning.dropped == 1
    assert len(model.as_robust_model().training_rows()[0].rows) == 4
