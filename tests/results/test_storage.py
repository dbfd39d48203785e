from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier

from lightning_robust import Radii, Threat, Verdicts, robust_radii, verify
from lightning_robust.core.content import content_fingerprint
from tests import grid

FIXTURES = Path(__file__).parents[1] / "fixtures"
FRAME = pd.DataFrame(
    {
        "age": np.array([30, 40], "int16"),
        "mixed": ["a", 1],
        7: pd.Categorical([2, None], [3, 2], ordered=True),
        "count": pd.array([1, None], "Int8"),
        "day": pd.to_datetime(["2020-01-01", None]),
        "name": ["x", "y"],
    },
    index=pd.Index(["p", "q"], name="id"),
)
WITNESSES = {
    "half precision": torch.ones(2, 3, 4, dtype=torch.bfloat16),
    "array": np.ones((2, 3), "float32"),
    "objects": np.array([["a", 1.5], [None, True]], object),
    "sparse": sparse.csr_matrix(np.eye(2, dtype="float32")),
    "polars": polars.DataFrame({"a": [1, None], "b": ["x", "y"]}),
    "pandas": FRAME,
}


def two_verdicts():
    return verify(grid.threshold(), grid.X[[0, 49]], grid.Y[[0, 49]], grid.THREAT)


@pytest.mark.parametrize("name", WITNESSES)
def test_verdicts_come_back_whole(name):
    verdicts = replace(two_verdicts(), witness=WITNESSES[name], labels=np.array(["no", "yes"]))
    verdicts.save("v.pt")
    loaded = Verdicts.load("v.pt")
    assert content_fingerprint(vars(loaded)) == content_fingerprint(vars(verdicts))
    assert type(loaded.witness) is type(verdicts.witness)
    pd.testing.assert_frame_equal(loaded.to_frame(), verdicts.to_frame())


def test_radii_come_back_whole_and_keep_the_index_of_the_rows():
    x = pd.DataFrame({"score": [0.0, 0.25, 0.75]}, index=[7, 8, 9])
    tree, threat = DecisionTreeClassifier().fit(x, [0, 0, 1]), Threat.from_budgets({"score": 1})
    robust_radii(tree, x, [0, 0, 1], threat).save("r.pt")
    loaded = Radii.load("r.pt")
    assert loaded.threat == threat
    assert tree.predict(loaded.witness).tolist() == [1, 1, 0]
    assert loaded.to_frame().lower.to_dict() == pytest.approx({7: 0.5, 8: 0.25, 9: 0.25})


def test_the_frame_gives_each_example_its_verdict_and_proved_margin():
    frame = verify(grid.threshold(), grid.X, grid.Y, grid.THREAT).to_frame()
    proved = frame[grid.ASTUTE.numpy()]
    assert frame.verdict.value_counts().to_dict() == {"proved": 80, "refuted": 20}
    np.testing.assert_allclose(proved.margin, (grid.X[grid.ASTUTE, 0] - 0.5).abs() - 0.1, atol=1e-6)
    assert set(proved.method) == {"intervals"}
    assert (proved.seconds > 0).all()


def test_format_1_opens():
    verdicts = Verdicts.load(FIXTURES / "verdicts_v1.pt")
    assert verdicts.to_frame().verdict.to_dict() == {7: "proved", 8: "refuted", 9: "refuted"}
    assert verdicts.threat == Threat.from_budgets({"score": {"change": 0.3, "integer": False}})
    radii = Radii.load(FIXTURES / "radii_v1.pt")
    assert radii.lower[1:].tolist() == pytest.approx([0.25, 0.25])


def test_another_kind_a_newer_format_and_a_damaged_file_are_refused():
    two_verdicts().save("v.pt")
    with pytest.raises(ValueError, match="is a file of verdicts, not a file of radii"):
        Radii.load("v.pt")
    torch.save(torch.load("v.pt") | {"format": 2}, "newer.pt")
    with pytest.raises(ValueError, match="newer format 2"):
        Verdicts.load("newer.pt")
    Path("cut.pt").write_bytes(Path("v.pt").read_bytes()[:200])
    torch.save({"kind": "file of verdicts", "format": 1, "values": print}, "code.pt")
    for name in ("cut.pt", "code.pt"):
        with pytest.raises(ValueError, match="damaged"):
            Verdicts.load(name)
