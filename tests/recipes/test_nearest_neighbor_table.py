from pathlib import Path

import nearest_neighbor_table
import pytest
from _cli import run

CONFIG = Path(nearest_neighbor_table.__file__).parent / "configs" / "nearest_neighbor_table.yaml"


def table(*args):
    return run(
        nearest_neighbor_table.main,
        ["--config", str(CONFIG), "--ks", "[1]", "--estimators", "[]", *args],
    )


@pytest.mark.slow
def test_pruning_widens_the_radii_of_half_moons():
    plain, pruned = table("--data-sets", "[half-moons]").to_dict("records")
    assert pruned["test/mean_radius_lower"] == pruned["test/mean_radius_upper"]
    assert pruned["gain"] == pytest.approx(
        pruned["test/mean_radius_upper"] / plain["test/mean_radius_upper"]
    )
    assert pruned["gain"] > 2


@pytest.mark.slow
def test_a_tree_has_exact_radii_too():
    rows = table("--data-sets", "[half-moons]", "--ks", "[]", "--estimators", "[tree]")
    assert rows["test/mean_radius_lower"].tolist() == rows["test/mean_radius_upper"].tolist()
    assert rows["gain"].iloc[1] > 1


@pytest.mark.slow
def test_mean_radii_of_the_published_tables(real_data):
    results = table("--data-dir", str(real_data), "--data-sets", "[diabetes, breast-cancer]")
    means = results.xs("plain", level="variant")["test/mean_radius_upper"]
    assert means.tolist() == pytest.approx([0.0317, 0.1338], abs=5e-5)


def test_missing_data_is_named_before_any_run_starts():
    with pytest.raises(SystemExit, match=r"australian\.libsvm"):
        table("--data-dir", "nowhere")
    assert not Path("mlruns").exists()
