from pathlib import Path

import nonparametric_examples
import pytest
from _cli import run

CONFIG = Path(nonparametric_examples.__file__).parent / "configs" / "nonparametric_examples.yaml"
# The accuracy and the astuteness on the distribution, in closed form.
EXPECTED = {
    (1, "Bayes"): (0.818, 0),  # ½ + 1/π
    (1, "constant"): (0.5, 0.5),
    (2, "histogram"): (1, 0.8),
    (2, "1-NN"): (1, 1),
    (3, "exp(-min(u, 0.2)²) kernel"): (0.9, 0.9),
    (3, "1/(1 + u) kernel"): (1, 0.9),
    (3, "Gaussian kernel"): (1, 1),
}


@pytest.mark.slow
def test_examples_match_their_closed_forms():
    small = ["--train-size", "400", "--test-size", "300"]
    table = run(nonparametric_examples.main, ["--config", str(CONFIG), *small])
    for name, (accuracy, astuteness) in EXPECTED.items():
        row = table.loc[name]
        assert row["test/accuracy"] == pytest.approx(accuracy, abs=0.06), name
        assert row["test/astuteness_lower"] == pytest.approx(astuteness, abs=0.06), name
        assert row["test/astuteness_lower"] == row["test/astuteness_upper"], name
