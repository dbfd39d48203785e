"""On noise every model errs half of the time, so any certificate below one half is false."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.stats import beta
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust import (
    EstimatorModule,
    RobustBoostingClassifier,
    Threat,
    certify_network,
    fit_and_certify,
)
from tests import toys
from tests.networks.verification.parts import Function

THREAT = Threat("linf", 0.001)
UNSTOPPED = {"n_estimators": 2, "early_stopping": False, "random_state": 0}


def noise(rows=400):
    torch.manual_seed(0)
    return TensorDataset(torch.randn(rows, 400), torch.randint(2, (rows,)))


def run(net, data, **options):
    settings = {"risk": "worst_case", "prior_epochs": 10, "posterior_epochs": 1, "draws": 2000}
    settings |= {"prior_kwargs": {"learning_rate": 0.05}, "trainer_kwargs": toys.QUIET}
    return fit_and_certify(net, data, None, THREAT, logger=False, **settings | options)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2, 400))
        self.ws = [self.w]

    def forward(self, x):
        return x @ self.ws[0].T


def compiled():
    net = nn.Linear(400, 2)
    net.forward = torch.compile(net.forward, backend="eager")
    return net


def under_two_names():
    net = Function(lambda x, body: body(x), nn.Sequential(nn.Linear(400, 2)))
    net.fc = net.layers[0][0]
    return net


@pytest.mark.slow
@pytest.mark.parametrize("make", [Listed, compiled, under_two_names])
def test_a_voter_runs_on_its_drawn_weights_and_the_users_network_is_untouched(make):
    net = make()
    before = [weight.clone() for weight in net.parameters()]
    result = run(net, noise(), variance=[1e-6, 1], posterior_epochs=20)
    x, y = result.data.prior_set[:]
    assert result.certificate.bound >= 0.5
    assert (result.posterior.prior_network()(x).argmax(1) == y).float().mean() > 0.7
    assert all(map(torch.equal, before, net.parameters()))


def test_a_network_is_not_certified_on_rows_that_it_has_seen():
    data = noise()
    first = run(nn.Linear(400, 2), data)
    mean, learned = first.posterior.prior_network(), first.posterior.gaussian.net
    for attempt in (
        lambda: run(mean.requires_grad_(), data, seed=1),
        lambda: certify_network(mean, data, THREAT),
        lambda: certify_network(learned, first.data.bound_set, THREAT),
    ):
        with pytest.raises(ValueError, match=r"trained|seen|learn"):
            attempt()
    assert certify_network(mean, first.data.bound_set, THREAT).priors == 10


def test_near_copies_are_refused_and_groups_keep_them_together():
    groups = torch.arange(100).repeat(8)
    x, y = noise(100)[groups]
    data = TensorDataset(x + 1e-3 * torch.randn_like(x), y)
    with pytest.raises(ValueError, match="groups="):
        run(nn.Linear(400, 2), data, vote="drawn", prior_epochs=1)
    certificate = run(nn.Linear(400, 2), data, vote="drawn", groups=groups).certificate
    assert (certificate.m, certificate.bound >= 0.5) == (50, True)
    assert "new group" in " ".join(str(certificate).split())


def test_certify_network_refuses_near_copies_unless_told_what_they_are():
    torch.manual_seed(0)
    groups = torch.arange(40).repeat(25)
    x = torch.rand(40, 5)[groups] + 1e-4 * torch.randn(1000, 5)
    net = nn.Linear(5, 2)
    net.bias.data = torch.tensor([9.0, 0.0])
    held_out = (x, torch.zeros(1000))
    with pytest.raises(ValueError, match="near copies"):
        certify_network(net, held_out, THREAT)
    grouped = certify_network(net, held_out, THREAT, groups=groups)
    assert grouped.bound == pytest.approx(1 - 0.05 ** (1 / 40))  # 0.072
    assert certify_network(net, held_out, THREAT, allow_duplicates=True).m == 1000


def coin_flips():
    rng = np.random.default_rng(0)
    return rng.random((400, 4)), rng.integers(2, size=400)


@pytest.mark.parametrize(
    "model",
    [
        EstimatorModule(DecisionTreeClassifier()),
        EstimatorModule(DecisionTreeClassifier(), prune=Threat("linf", 0.05)),
        KNeighborsClassifier(1),
        make_pipeline(StandardScaler(), KNeighborsClassifier(1)),
        SVC(kernel="linear"),
        make_pipeline(StandardScaler(), RobustBoostingClassifier(THREAT, **UNSTOPPED)),
    ],
    ids=["module", "pruned", "neighbours", "pipeline", "support vectors", "robust booster"],
)
def test_an_estimator_is_not_certified_on_the_rows_that_it_was_fitted_on(model):
    x, y = coin_flips()
    model.fit(x[:200], y[:200])
    for rows in (slice(200), slice(50, 100), slice(150, 400)):
        with pytest.raises(ValueError, match=r"trained on \d+ of"):
            certify_network(model, (x[rows], y[rows]), THREAT)
    assert certify_network(model, (x[200:], y[200:]), THREAT).bound > 0.5


@pytest.mark.filterwarnings("ignore:No trees")
def test_the_booster_knows_the_rows_that_chose_its_rounds_and_stores_none():
    x, y = coin_flips()
    model = RobustBoostingClassifier(THREAT, n_estimators=2, random_state=0)
    model.fit(x[:200], y[:200], X_val=x[200:], y_val=y[200:])
    with pytest.raises(ValueError, match="trained on 200 of the 200"):
        certify_network(model, (x[200:], y[200:]), THREAT)
    assert not any(row.tobytes() in pickle.dumps(model) for row in x[[0, 200]])


@pytest.mark.filterwarnings("error:.*equal to others")
def test_a_few_copies_never_tighten_a_hold_out_bound():
    x = np.random.default_rng(0).random((400, 4))
    y = (x[:, 0] > 0.5).astype(int)
    y[0] = 1 - y[0]
    model = DecisionTreeClassifier().fit([[0.0] * 4, [1, 0, 0, 0]], [0, 1])
    threat = THREAT.with_radius(0)
    for copied, errors in ((1, 1), (0, 3)):
        rows = [copied, copied, *range(400)]
        found = certify_network(model, (x[rows], y[rows]), threat)
        assert found.m == 400
        assert found.bound == pytest.approx(beta.ppf(0.95, errors + 1, 400 - errors))


def test_the_fitted_rows_are_known_after_a_checkpoint_and_in_another_container():
    x, y = coin_flips()
    frame = pd.DataFrame(x, columns=list("abcd"))
    EstimatorModule(DecisionTreeClassifier()).fit(frame, y).save("tree.ckpt")
    model = EstimatorModule.load_from_checkpoint("tree.ckpt")
    others = frame.astype("float32"), frame[list("dcba")].assign(id=range(400)), sparse.csr_array(x)
    for rows in (frame, x, *others):
        with pytest.raises(ValueError, match="trained on 400 of the 400"):
            certify_network(model, (rows, y), THREAT, allow_duplicates=True)


def test_rows_of_discrete_data_may_equal_the_fitted_ones():
    x = np.random.default_rng(0).integers(4, size=(1000, 4))
    y = (x[:, 0] > 1).astype(int)
    model = EstimatorModule(DecisionTreeClassifier()).fit(x[:500], y[:500])
    with pytest.warns(UserWarning, match="allow_duplicates"):
        assert certify_network(model, (x[500:], y[500:]), THREAT).empirical == 0
