import json
from pathlib import Path

import pytest

from lightning_robust import verify
from tests.callbacks import two_ranks
from tests.metrics.test_metrics import cases
from tests.networks.attacks.linear import linear_case
from tests.ranks import on_two_ranks


@pytest.mark.slow
def test_two_processes_give_the_figures_of_one():
    assert on_two_ranks(two_ranks.write_figures) == [0, 0]
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second

    alone = two_ranks.evaluate()
    assert 0 < alone["geometry"]["test/astuteness_lower"] < 1
    for name, figures in alone.items():
        # The k-NN module logs its own accuracy, as a mean of float32 means.
        assert first[name] == pytest.approx(figures, abs=1e-6)
    case = linear_case(n=11)
    direct = verify(case.net, case.x, case.y, case.threat)
    assert direct.proved.any()
    for found in (first["examples"], two_ranks.each_example()):
        assert found["margin"] == pytest.approx(direct.margin.nan_to_num(-99).tolist(), abs=1e-4)
        assert found["methods"] == direct.methods.tolist()
    for found, (metric, _, arguments, expected) in zip(first["metrics"], cases(), strict=True):
        assert found == pytest.approx(expected)
        metric.update(*arguments)
    assert first["interval"] == [end.item() for end in metric.interval()]
