from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_robust import Certificate, Threat, fit_and_certify, load_results, load_run
from tests import toys

quick = partial(
    fit_and_certify, risk="averaged", prior_epochs=3, n=3, draws=500, trainer_kwargs=toys.QUIET
)
SETS = toys.blobs(400), toys.blobs(50, seed=1)


@pytest.mark.slow
def test_one_run_holds_settings_curves_certificate_and_checkpoint():
    options = {"prior_epochs": 8, "prior_kwargs": {"learning_rate": 0.05}}
    run = quick(toys.network(), *SETS, toys.THREAT, **options)
    (row,) = load_results("lightning-robust").to_dict("records")
    assert (row["run_id"], row["status"], row["model_kind"]) == (run.run_id, "FINISHED", "vote")
    assert row["certificate/averaged/bound"] == run.certificate.bound < 0.6
    assert row["test/astuteness_upper"] == 1 - run.test_risks.white_box
    assert {"prior/loss", "posterior/kl", "posterior/bound_estimate", "threat/radius"} <= set(row)
    assert (row["params.prior/learning_rate"], row["params.posterior/voters"]) == ("0.05", "hard")
    (stored,) = Path("mlruns").rglob("averaged.json")
    assert Certificate.load(stored) == run.certificate
    x = SETS[1].tensors[0]
    assert torch.equal(load_run(run.run_id, net=toys.network(seed=1))(x), run.posterior(x))
    assert [path.name for path in Path().iterdir()] == ["mlruns"]


@pytest.mark.slow
def test_the_variance_is_searched_by_the_bound_and_counted():
    options = {"bound_size": "all", "posterior_epochs": 10, "logger": False}
    run = quick(nn.Linear(4, 2), *SETS, toys.THREAT, variance=[1e-8, 0.5, 1e-6], **options)
    assert (run.certificate.variance, run.certificate.priors, run.certificate.m) == (0.5, 3, 400)


@pytest.mark.slow
def test_a_network_without_intervals_falls_back_to_pgd_only_for_an_averaged_risk():
    net = toys.network(2, nn.Softsign())
    run = quick(net, *SETS, toys.THREAT, posterior_epochs=0, logger=False)
    assert (run.certificate.kl, run.certificate.priors, run.run_id) == (0, 3, None)
    with pytest.raises(ValueError, match=r"(?s)Softsign.*risk=.averaged"):
        quick(net, *SETS, toys.THREAT, risk="worst_case", logger=False)


@pytest.mark.slow
def test_the_certificate_does_not_depend_on_loader_workers():
    certificates = [
        quick(
            toys.network(2, nn.Dropout()),
            *SETS,
            toys.THREAT,
            logger=False,
            data_kwargs={"num_workers": workers, "augment": lambda x: x + torch.rand(4) / 9},
        ).certificate
        for workers in (0, 2)
    ]
    assert certificates[0] == certificates[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threat": Threat("l1", 0.1)}, "non-parametric"),
        ({"threat": Threat("linf", 0.1, (0, 1))}, "bounds"),
        ({"delta": 2}, "delta"),
        ({"n": 0}, "n must"),
        ({"draws": 0}, "draws"),
        ({"test_examples": 0}, "test_examples"),
        ({"prior_epochs": 0}, "prior_epochs"),
        ({"posterior_kwargs": {"voters": "x"}}, "voters"),
        ({"trainer_kwargs": {"max_epochs": 3}}, "prior_epochs="),
    ],
)
def test_bad_settings_are_refused_before_a_run_starts(options, cause):
    with pytest.raises(ValueError, match=cause):
        quick(toys.network(), *SETS, **{"threat": toys.THREAT} | options)
    assert not Path("mlruns").exists()
