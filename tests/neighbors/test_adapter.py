import numpy as np
import pandas as pd
import pytest
import torch

from lightning_robust import HistogramModule, KernelModule, KNNModule, Threat
from lightning_robust.core.errors import ContradictionError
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
