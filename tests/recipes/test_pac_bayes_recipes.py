"""The PAC-Bayes recipes and their shipped configs, on a few generated images."""

from fractions import Fraction
from pathlib import Path

import _paper_cells
import mnist
import paper_grid
import prior_share
import propositions
import pytest
import six_tasks
import torch
import tree_voters
from _cli import run
from _networks import small_cnn

from lightning_robust import Threat, certify, fit_and_certify, load_results, load_run
from lightning_robust.pac_bayes.demo import demo
from tests.tracking.stores import new_store

CONFIGS = Path(mnist.__file__).parent / "configs"


def start(recipe, flags, config=None):
    config = config or CONFIGS / f"{recipe.__name__}.yaml"
    return run(recipe.main, ["--config", str(config), *flags.split()])


@pytest.mark.slow
def test_the_demo_meets_its_bound_and_says_how_to_open_the_run(capsys):
    certificate = demo(epochs=30)
    assert (certificate.subject, certificate.risk) == ("drawn vote", "worst_case")
    assert certificate.bound < 0.3
    assert "lightning-robust ui" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(CONFIGS.glob("mnist*.yaml")), ids=lambda path: path.stem)
def test_mnist(bars, config):
    flags = "--digits 1v7 --radius 0.1 --augmentation 0.3 --fashion false "
    flags += "--epochs 10 --batch-size 16 --overshoot 1.2 --clean-weight 0.5 "
    flags += "--learning-rate 0.003 --ramp 0.3 "
    flags += "--bound-size 100 --draws 100 --test-examples 2 --risks [worst_case] --tried 2"
    (certificate,) = start(mnist, bars + flags, config)
    assert (certificate.m, certificate.priors, certificate.risk) == (100, 2, "worst_case")
    assert certificate.empirical < 0.05


@pytest.mark.slow
def test_the_six_tasks_and_their_pilot_which_leaves_out_s(bars, monkeypatch):
    runs = []

    def shortened(net, train, test, threat, **settings):
        sizes = {"prior_epochs": 3, "bound_size": 30, "posterior_kwargs": {"vote_size": 1}}
        runs.append(fit_and_certify(net, train, None, threat, **settings | sizes))
        return runs[-1]

    new_store()
    monkeypatch.setattr(mnist, "fit_and_certify", shortened)
    monkeypatch.setattr(
        mnist, "certify", lambda *vote, **ask: certify(*vote, **ask | {"draws": 30})
    )
    table = start(six_tasks, "--fashion-dir . --tasks [sandal-boot]")
    assert table["drawn vote, worst_case"].tolist() == [run.certificate.bound for run in runs]
    assert table["hold-out, worst_case"].tolist() == [run.baseline.bound for run in runs]
    assert table["majority vote, averaged"].isna().tolist() == [False, True]
    assert [run.certificate.threat for run in runs] == [
        Threat("linf", 0.1, (0, 1)),
        Threat("l2", 1.0, (0, 1)),
    ]
    assert [run.certificate.priors for run in runs] == [1, 1]
    mnist.main("5v9", Path(), bound_size=30, network="dense", augmentation=0, pilot=True)
    assert torch.equal(runs[-1].data.split.x, runs[0].data.prior_set[:][0])


@pytest.mark.slow
def test_a_stopped_grid_resumes_and_its_table_comes_from_the_store(bars, monkeypatch):
    sizes = {"network": "small", "prior_epochs": 1, "posterior_epochs": 1, "defense_steps": 1}
    sizes |= {"attack_steps": 1, "bound_size": 40, "n": 2, "draws": 40, "vote_size": 1}
    flags = bars + "--pairs [1v7] --radii [0.1] --defenses [PGD_U] "
    flags += " ".join(f"--settings.{name} {value}" for name, value in sizes.items())
    measure, measured = _paper_cells.Row.measure, []

    def stop_once(self, method, attack, logger):
        measured.append((attack, method))
        if len(measured) == 3:
            raise KeyboardInterrupt
        measure(self, method, attack, logger)

    monkeypatch.setattr(_paper_cells.Row, "measure", stop_once)
    with pytest.raises(KeyboardInterrupt):
        start(paper_grid, flags)
    table = start(paper_grid, flags)
    assert (len(measured), len(set(measured)), table.shape) == (7, 6, (2, 7))
    runs = load_results("paper-grid")
    assert runs.dropna(subset="parent_run_id").status.value_counts().to_dict() == {
        "FINISHED": 6,
        "KILLED": 1,
    }
    for run_id in runs.query("status == 'FINISHED'").dropna(subset="parent_run_id").run_id:
        assert load_run(run_id, net=small_cnn(2))(torch.zeros(1, 1, 28, 28)).shape == (1, 2)
    assert start(paper_grid, flags).equals(table)
    assert len(measured) == 7


@pytest.mark.slow
def test_trees_that_never_err_get_the_closed_form(bars):
    figures = start(tree_voters, bars + "--bound-size 100 --n 2 --trees 3 --epochs 8")
    expected = 2 * (1 - (0.05 / 101) ** (1 / 100))
    assert figures["certificate/averaged/theorem6/bound"] == pytest.approx(expected)
    assert figures["test/astuteness_upper"] == 1
    fresh = tree_voters.Forest(28 * 28, 3, None)
    assert load_run(load_results("tree-voters").run_id[0], net=fresh).leaves.abs().ne(1).any()


@pytest.mark.slow
def test_only_pac_bayes_says_anything_without_prior_data(bars):
    flags = (
        "--sizes [200] --shares [0,0.5] --variances [0.003] --budgets [40] --steps 100 --draws 400"
    )
    none, half = start(prior_share, bars + flags)[prior_share.BOUNDS].to_numpy()
    assert none[1] < 0.9 < none[2]
    assert half[2] < half[1] < half[0]
    assert Path("outputs/prior-share.png").exists()


@pytest.mark.slow
def test_the_propositions():
    for risks in start(propositions, "--epochs 5 --n 20"):
        assert risks == sorted(risks)
    third = Fraction(1, 3)
    assert propositions.proposition4(Fraction(1)) == (third, 0, third)
    assert propositions.proposition4(Fraction(0)) == (third, third, 0)
