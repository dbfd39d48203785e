"""OutputRange and NeverClass, from every entry point, against closed forms and a dense grid."""

import math

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    PGD,
    AttackCallback,
    Certificate,
    HistogramModule,
    KernelModule,
    KNNModule,
    NeverClass,
    OutputRange,
    Radii,
    SmoothedModule,
    Threat,
    Verdicts,
    certify_network,
    plot_astuteness,
    robust_radii,
    verify,
)
from lightning_robust.core.ranks import Ranks
from lightning_robust.votes.vote import DrawnVote
from tests import toys

THREAT = Threat("linf", 0.25)
GENERATOR = torch.Generator().manual_seed(0)
CENTERS = torch.tensor([[1.0, 0.0], [-0.5, 0.9], [-0.5, -0.9]])
X = torch.randn(40, 2, generator=GENERATOR)
LABELS = torch.arange(60) % 3
TRAIN = CENTERS[LABELS] + 0.35 * torch.randn(60, 2, generator=GENERATOR)
SLOPES = torch.tensor([2.0, -1.0])
TARGETS = X @ SLOPES + torch.randn(40, generator=GENERATOR)
# How far the regression's output is from the end of a range of ±1.5, and so its L∞ radius.
RADII = ((1.5 - (X @ SLOPES - TARGETS).abs()) / SLOPES.abs().sum()).clamp(min=0).double()


def linear(weight):
    layer = nn.Linear(2, len(weight), bias=False)
    layer.weight.data = weight.clone()
    return layer


def band(y):
    return OutputRange(y - 1.5, y + 1.5)


class Wrapped(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def test_step(self, batch, batch_idx):
        pass


def run_callback(net, targets, threat=THREAT, shuffle=False, **options):
    callback = AttackCallback(threat, verify=True, **options)
    loader = DataLoader(TensorDataset(X, targets), batch_size=13, shuffle=shuffle)
    [logged] = toys.trainer(callbacks=[callback]).test(Wrapped(net), loader, verbose=False)
    return callback, logged


def reaches(predict, forbidden):
    """Where a dense grid of each example's region holds a point of the class."""
    steps = torch.linspace(-0.2499, 0.2499, 21)
    points = (X[:, None] + torch.cartesian_prod(steps, steps)).reshape(-1, 2)
    return (torch.as_tensor(predict(points)).view(len(X), -1) == forbidden).any(1)


def test_a_range_on_a_linear_regression_is_exact(device):
    net = nn.Sequential(linear(SLOPES[None]), nn.Flatten(0)).to(device)
    verdicts = verify(net, X, band(TARGETS), THREAT)
    assert torch.equal(verdicts.proved, RADII > 0.25)
    assert 0 < verdicts.lower == verdicts.upper < 1
    outputs = net(verdicts.witness.to(device)).cpu()
    assert torch.equal((outputs - TARGETS).abs() > 1.5, verdicts.refuted)
    radii = robust_radii(net, X, band(TARGETS), Threat("linf", 1.0))
    assert (radii.lower <= RADII + 1e-6).all()
    assert (radii.upper >= RADII - 1e-6).all()
    assert (radii.upper - radii.lower).max() < 2e-3


def test_a_range_is_about_the_outputs_as_they_are_and_may_be_open_at_one_end():
    net = nn.Sequential(linear(torch.eye(2)), nn.Sigmoid())
    wanted = OutputRange([[-math.inf, 0.3]], [[0.6, math.inf]])
    expected = ((X[:, 0] + 0.25).sigmoid() <= 0.6) & ((X[:, 1] - 0.25).sigmoid() >= 0.3)
    verdicts = verify(net, X, wanted, THREAT)
    assert torch.equal(verdicts.proved, expected)
    assert torch.equal(verdicts.refuted, ~expected)


CLASSIFIERS = {
    "network": lambda: linear(CENTERS),
    "hard vote": lambda: DrawnVote([linear(CENTERS + 0.05 * i) for i in range(3)], "hard", X),
    "1-NN": lambda: KNNModule(1).fit(TRAIN, LABELS),
    "5-NN": lambda: KNNModule(5).fit(TRAIN, LABELS),
    "kernel": lambda: KernelModule(0.3).fit(TRAIN, LABELS),
    "histogram": lambda: HistogramModule(8).fit(TRAIN, LABELS),
    "two classes": lambda: KNNModule(3).fit(TRAIN, (LABELS == 1).long()),
    "scikit-learn's 1-NN": lambda: KNeighborsClassifier(1).fit(TRAIN, LABELS),
    "scikit-learn's L1 5-NN": lambda: KNeighborsClassifier(5, p=1).fit(TRAIN, LABELS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_never_class_agrees_with_a_grid(name):
    model = CLASSIFIERS[name]()

    def predict(x):
        return torch.as_tensor(
            model.predict(x) if hasattr(model, "predict") else model(x).argmax(1)
        )

    reached = reaches(predict, 1)
    verdicts = verify(model, X, NeverClass(1), THREAT, progress=False)
    assert not (verdicts.proved & reached).any()
    assert (predict(verdicts.witness)[verdicts.refuted] == 1).all()
    assert torch.equal(verdicts.correct, predict(X) != 1)
    assert verdicts.refuted.sum() >= 0.8 * reached.sum()
    kept = verify(model, X, predict(X), THREAT, progress=False).proved & verdicts.correct
    assert kept.any()
    assert verdicts.proved[kept].all()
    if "1-NN" in name:
        assert not verdicts.undecided.any()
        assert verdicts.proved.sum() > kept.sum()
    radii = robust_radii(model, X[:8], NeverClass(1), THREAT, progress=False)
    assert not (radii.proved(0.25) & reached[:8]).any()


def test_never_class_for_smoothing():
    model = SmoothedModule(linear(CENTERS), sigma=0.25, samples=2000)
    verdicts = verify(model, X, NeverClass(1), Threat("l2", 0.1), progress=False)
    # Three equal sectors are their own smoothing, so the distance to the class is known.
    rivals = CENTERS[[0, 2]] - CENTERS[1]
    distance = (X @ (rivals / rivals.norm(dim=1, keepdim=True)).T).amax(1)
    assert verdicts.lower > 0.4
    assert (distance[verdicts.proved] > 0.09).all()
    assert verdicts.refuted[distance < -0.1].all()
    assert (distance[verdicts.refuted] < 0.11).all()


@pytest.mark.parametrize(
    ("model", "wanted", "message"),
    [
        (lambda: linear(CENTERS), lambda: NeverClass(3), "classes are 0…2"),
        (lambda: linear(CENTERS), lambda: NeverClass("cat"), "names the class 'cat'"),
        (CLASSIFIERS["1-NN"], lambda: NeverClass(-1), "classes are 0…2"),
        (CLASSIFIERS["1-NN"], lambda: OutputRange(0, 1), "answers with a class"),
        (CLASSIFIERS["hard vote"], lambda: OutputRange(0, 1), "answers with a class"),
        (lambda: linear(CENTERS), lambda: OutputRange([0, 0, 0], 1), r"shape \(1, outputs\)"),
        (lambda: linear(CENTERS), lambda: OutputRange([[0, 0]], 1), "about 2 outputs"),
        (lambda: linear(CENTERS), lambda: OutputRange(1, 0), "holds no number"),
        (lambda: linear(CENTERS), lambda: OutputRange(math.nan, 0), "holds no number"),
        (lambda: linear(CENTERS), lambda: NeverClass([0, 1]), "40 inputs"),
    ],
)
def test_a_question_that_does_not_fit_is_refused(model, wanted, message):
    with pytest.raises(ValueError, match=message):
        verify(model(), X, wanted(), THREAT)


def test_results_say_what_was_asked_and_keep_it_in_their_files():
    verdicts = verify(linear(SLOPES[None]), X, band(TARGETS), THREAT)
    verdicts.save("v.pt")
    text = str(Verdicts.load("v.pt"))
    assert "the output stays in its range (3 wide)" in text
    assert not any(word in text.lower() for word in ("accuracy", "astuteness", "class"))
    assert "label" not in verdicts.to_frame()
    robust_radii(linear(CENTERS), X[:4], NeverClass(2), THREAT).save("r.pt")
    assert "the answer is never class 2" in repr(Radii.load("r.pt"))


def test_the_plot_says_what_was_asked():
    radii = robust_radii(linear(CENTERS), X, NeverClass(1), THREAT)
    figure = plot_astuteness({"linear": radii}, np.linspace(0, 0.25))
    assert figure.axes[0].get_ylabel() == "Share where\nthe answer is never class 1"


def test_a_resume_file_belongs_to_one_specification():
    net = linear(CENTERS)
    first = verify(net, X, NeverClass(1), THREAT, resume="run.pt")
    again = verify(net, X, NeverClass(1), THREAT, resume="run.pt", time_budget=0)
    assert first.proved.any()
    assert torch.equal(again.proved, first.proved)
    for other in (NeverClass(2), torch.ones(40, dtype=torch.int64), OutputRange(-1, 1)):
        with pytest.raises(ValueError, match="another data"):
            verify(net, X, other, THREAT, resume="run.pt")
    certify_network(net, (X, NeverClass(1)), THREAT, resume="certificate.pt")
    with pytest.raises(ValueError, match="another data"):
        certify_network(net, (X, NeverClass(2)), THREAT, resume="certificate.pt")


@pytest.mark.slow
def test_every_entry_point_counts_the_same_examples(monkeypatch):
    monkeypatch.setattr("lightning_robust.data.streams.rows_in_a_chunk", lambda values: 7)
    net = linear(SLOPES[None])
    data = TensorDataset(X, TARGETS)
    expected = RADII > 0.25
    for wanted in (band, band(TARGETS)):
        assert torch.equal(verify(net, data, wanted, THREAT).proved, expected)
        callback, logged = run_callback(net, TARGETS, specification=wanted)
        assert torch.equal(callback.verdicts.proved, expected)
        assert set(logged) == {f"test/in_range_{end}" for end in ("clean", "lower", "upper")}
        assert logged["test/in_range_lower"] == pytest.approx(expected.float().mean())
        certificate = certify_network(net, data, THREAT, specification=wanted)
        assert round(certificate.empirical * 40) == (~expected).sum()
    assert certify_network(net, (X, band(TARGETS)), THREAT).bound == certificate.bound
    assert "the output stays in its range (3 wide)" in " ".join(str(certificate).split())
    certificate.save("certificate.json")
    assert Certificate.load("certificate.json") == certificate

    groups = np.arange(40) // 2
    by_function = certify_network(net, data, THREAT, specification=band, groups=groups)
    by_places = certify_network(net, data, THREAT, specification=band(TARGETS), groups=groups)
    assert by_places.m == 20
    assert by_places.empirical == by_function.empirical


def test_the_callback_names_the_class_and_refuses_places_that_it_cannot_know():
    _, logged = run_callback(linear(CENTERS), LABELS[:40], specification=NeverClass(1))
    expected = verify(linear(CENTERS), X, NeverClass(1), THREAT)
    assert logged["test/never_class_1_lower"] == pytest.approx(expected.lower)
    with pytest.raises(ValueError, match="Turn shuffle off"), pytest.warns(match="shuffl"):
        run_callback(linear(SLOPES[None]), TARGETS, shuffle=True, specification=band(TARGETS))


def own_boxes():
    """A threat with a box for each example, and where the regression stays in its band there."""
    generator = torch.Generator().manual_seed(1)
    low = X - 0.3 * torch.rand(X.shape, generator=generator)
    high = X + 0.3 * torch.rand(X.shape, generator=generator)
    low[5] = high[5] = X[5]
    least = torch.minimum(low * SLOPES, high * SLOPES).sum(1)
    most = torch.maximum(low * SLOPES, high * SLOPES).sum(1)
    expected = (least >= TARGETS - 1.5) & (most <= TARGETS + 1.5)
    return Threat("linf", 1, bounds=(low, high)), expected


@pytest.mark.slow
def test_each_example_keeps_its_own_box_through_every_chunking(monkeypatch):
    monkeypatch.setattr("lightning_robust.data.streams.rows_in_a_chunk", lambda values: 7)
    monkeypatch.setattr("lightning_robust.networks.batch._CHUNK_EXAMPLES", 3)
    threat, expected = own_boxes()
    net = linear(SLOPES[None])
    data = TensorDataset(X, TARGETS)
    callback, _ = run_callback(net, TARGETS, threat, specification=band)
    in_parts = verify(net, data, band, threat, forward=lambda net, x, batch: net(x))
    for verdicts in (verify(net, X, band(TARGETS), threat), in_parts, callback.verdicts):
        assert torch.equal(verdicts.proved, expected)
        assert torch.equal(verdicts.refuted, ~expected)
        assert verdicts.threat == threat
    assert torch.equal(robust_radii(net, X, band(TARGETS), threat).proved(1), expected)
    certificate = certify_network(net, data, threat, specification=band)
    assert round(certificate.empirical * 40) == (~expected).sum()
    assert "within each example's own box" in str(certificate)
    assert len(certificate.to_json()) < 2000  # The boxes would give the rows away.
    with pytest.raises(ValueError, match="boxes for 40"):
        verify(net, X[:30], band(TARGETS[:30]), threat)


@pytest.mark.parametrize("name", ["5-NN", "scikit-learn's 1-NN", "smoothing"])
def test_witnesses_of_other_models_stay_in_their_own_boxes(name):
    threat, _ = own_boxes()
    threat = threat.with_radius(0.25)
    labels = (X @ CENTERS.T).argmax(1)
    smoothed = SmoothedModule(linear(CENTERS), sigma=0.25, samples=500)
    model = smoothed if name == "smoothing" else CLASSIFIERS[name]()
    verdicts = verify(model, X, labels, threat, progress=False)
    low, high = map(torch.tensor, threat.bounds)
    assert (verdicts.refuted & verdicts.correct).any()
    assert ((low <= verdicts.witness) & (verdicts.witness <= high)).all()


def test_each_rank_takes_its_own_boxes_and_ranges(monkeypatch):
    """The second of two ranks, without a second process."""

    class Second(Ranks):
        def __init__(self, across_ranks):
            self.rank = 1
            self.count = 2

        def gather(self, value):
            return [value]

        def hold_same_model(self, model):
            return True

    monkeypatch.setitem(verify.__globals__, "Ranks", Second)
    threat, expected = own_boxes()
    verdicts = verify(linear(SLOPES[None]), X, band(TARGETS), threat, attack=PGD(threat))
    assert torch.equal(verdicts.proved, expected[20:])
    assert torch.equal(verdicts.refuted, ~expected[20:])
