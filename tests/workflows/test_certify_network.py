import weakref
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, stats
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import (
    KNNModule,
    PacBayesDataModule,
    PosteriorModule,
    PriorModule,
    SmoothedModule,
    Threat,
    certify,
    certify_network,
)
from lightning_robust.core.errors import CopyMismatchError, NoProofError
from lightning_robust.core.fingerprint import fingerprint
from lightning_robust.data import rows as row_chunks
from lightning_robust.networks.graph import curves
from lightning_robust.workflows import proof_count
from tests.grid import THREAT, Then, X, Y, threshold
from tests.networks.attacks.linear import linear_case

GRID = TensorDataset(X, Y)
FLOATS = (torch.float32, torch.float64)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(row_chunks, "_CHUNK_ROWS", 33)


def binomial_bound(errors, m, delta=0.05):
    return stats.beta.ppf(1 - delta, errors + 1, m - errors)


class Rows(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


@pytest.mark.parametrize(
    "held_out",
    [
        GRID,
        (X, Y),
        (X.numpy(), Y.tolist()),
        [(x.tolist(), int(y)) for x, y in GRID],
        Rows(lambda: GRID),
        DataLoader(Rows(lambda: GRID), batch_size=7),
        DataLoader(GRID, batch_size=7, shuffle=True, drop_last=True),
        DataLoader(GRID, batch_sampler=[range(50, 100), range(50)]),
        DataLoader([(X[:60], Y[:60]), (X[60:], Y[60:])], batch_size=None),
    ],
)
def test_any_source_gives_the_same_certificate(held_out):
    net, before = threshold(), torch.get_rng_state()
    certificate = certify_network(net, held_out, THREAT)
    assert certificate.bound == pytest.approx(binomial_bound(20, 100))
    assert (certificate.m, certificate.verifier) == (100, "linear")
    assert certificate.data == fingerprint(X, Y)
    assert torch.equal(torch.get_rng_state(), before)


def test_only_a_few_chunks_are_held_at_once():
    alive, most = weakref.WeakSet(), []

    def collate(rows):
        batch = data.default_collate(rows)
        alive.add(batch[0])
        most.append(len(alive))
        return batch

    x = torch.rand(660, 1, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(x, x[:, 0] > 0.5), collate_fn=collate)
    certificate = certify_network(threshold(), loader, THREAT)
    assert certificate.empirical == pytest.approx(((x - 0.5).abs() <= 0.1).float().mean().item())
    assert len(most) > 40
    assert max(most) <= 3


def test_a_tighter_method_proves_more():
    net = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1, bias=False), threshold())
    net[0].weight.data, net[0].bias.data = torch.ones(2, 1), torch.ones(2)
    net[2].weight.data, net[3].bias.data[1] = torch.tensor([[2.0, -1.0]]), -1.5
    found = [
        certify_network(net, GRID, THREAT, method=m) for m in ("intervals", "linear", "branch")
    ]
    assert [(c.verifier, c.empirical) for c in found] == [
        ("intervals", 0.6),
        ("linear", 0.2),
        ("branch", 0.2),
    ]


def test_normalised_images(device):
    case = linear_case(inputs="images", n=60)
    certificate = certify_network(
        case.net.to(device), (case.x, case.y), case.threat, normalized=case.normalized
    )
    assert certificate.empirical == pytest.approx(1 - case.exact)


@pytest.fixture
def one_chunk_a_call(monkeypatch):
    """Time runs out after each timed call's first chunk. Lists the sizes of the chunks proved."""
    paced, sizes = proof_count.paced, []

    def once(ask, count, search, deadline, share):
        sizes.append(count)
        verdicts = paced(ask, count, search, deadline, share)
        if deadline.timed:
            deadline.stop()
        return verdicts

    monkeypatch.setattr(proof_count, "paced", once)
    return sizes


def test_the_examples_left_when_time_ends_are_unproved(one_chunk_a_call):
    nothing = certify_network(threshold(), GRID, THREAT, time_budget=0)
    assert (nothing.bound, nothing.verifier) == (1, "none")
    assert "raise time_budget" in " ".join(str(nothing).split())
    certificate = certify_network(threshold(), GRID, THREAT, time_budget=600)
    assert (certificate.m, certificate.empirical) == (100, 0.67)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "threat"),
    [
        (threshold, THREAT),
        (lambda: KNNModule(k=1).fit([[0.0], [1.0]], [0, 1]), THREAT),
        (lambda: LogisticRegression(tol=1e-8).fit([[0.0], [1.0]], [0, 1]), THREAT),
        (lambda: SmoothedModule(threshold(), 0.1, alpha=0.1, samples=300), Threat("l2", 0.1)),
    ],
    ids=["network", "neighbours", "linear", "smoothed"],
)
def test_short_calls_that_resume_end_at_the_bound_of_one_long_call(make, threat, one_chunk_a_call):
    """With smoothing, a row that is tried again must not get a second chance of a false proof."""
    whole = certify_network(make(), GRID, threat)
    losses = [
        certify_network(make(), GRID, threat, time_budget=600, resume="run.pt").empirical
        for _ in range(5)
    ]
    assert losses[0] > losses[1] > losses[2] > losses[3] == losses[4] == whole.empirical
    one_chunk_a_call.clear()
    assert certify_network(make(), GRID, threat, resume="run.pt").bound == whole.bound
    assert sum(one_chunk_a_call) <= round(100 * whole.empirical)


def test_a_resume_file_is_refused_for_another_question():
    def smoothed(seed):
        return SmoothedModule(threshold(), 0.1, samples=100, seed=seed)

    threat = Threat("l2", 0.1)
    certify_network(smoothed(0), GRID, threat, resume="run.pt")
    for name, question in {
        "model": (smoothed(1), GRID, threat),
        "data": (smoothed(0), (X, 1 - Y), threat),
        "threat": (smoothed(0), GRID, Threat("l2", 0.2)),
    }.items():
        with pytest.raises(ValueError, match=f"another {name},"):
            certify_network(*question, resume="run.pt")


def test_the_padding_of_a_distributed_sampler_is_dropped():
    samplers = (data.DistributedSampler(GRID, 3, rank) for rank in range(3))
    shards = [certify_network(threshold(), DataLoader(GRID, sampler=s), THREAT) for s in samplers]
    assert [shard.m for shard in shards] == [34, 33, 33]
    assert sum(shard.empirical * shard.m for shard in shards) == pytest.approx(20)


class ClassZero(data.Sampler):
    def __iter__(self):
        return iter(range(50))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": data.WeightedRandomSampler(X[:, 0], 50, replacement=False)}, "weights"),
        ({"sampler": data.RandomSampler(GRID, replacement=True, num_samples=2)}, "repeats"),
        ({"sampler": data.RandomSampler(GRID, num_samples=150)}, "more than once"),
        ({"sampler": [0, 1, 1]}, "more than once"),
        ({"sampler": ClassZero()}, "picks 50 of 100"),
        ({"batch_sampler": data.BatchSampler(data.WeightedRandomSampler(Y, 5), 2, False)}, "weig"),
        ({"batch_sampler": [[0, 1], [1, 2]]}, "more than once"),
    ],
)
def test_samplers_that_weight_or_repeat_rows_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        certify_network(threshold(), DataLoader(GRID, **options), THREAT)


@pytest.mark.parametrize(
    ("held_out", "message"),
    [
        (iter(GRID), "more than once"),
        (X, "pair"),
        ((X[:0], Y[:0]), "empty"),
        ((X, Y[:5]), "5 labels"),
        ((Y[:, None], Y), "float"),
        ((X.where(X < 0.99, torch.nan), Y), "NaN"),
        ((X, Y + (X[:, 0] > 0.99)), "highest is 2"),
        (data.Subset(GRID, [0, 1, 1]), "more than once"),
        (Rows(lambda: zip(X + torch.rand(1), Y, strict=True)), "changes between reads"),
        (DataLoader([(X[:9], Y[:9]), (X[9:, None], Y[9:])], batch_size=None), "one shape"),
        (pd.DataFrame({"x": X[:, 0], "y": Y}), "target_key="),
    ],
)
def test_bad_data_is_named(held_out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        certify_network(threshold(), held_out, THREAT)


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (threshold(), {"method": "crown"}, "'linear' or 'branch'"),
        (threshold().bfloat16(), {}, "half-precision"),
        (Then(threshold(), lambda z: z - z.mean(0)), {}, "rest of the batch"),
        (Then(threshold(), lambda z: z.sort().values), {"time_budget": 0}, "sort"),
    ],
)
def test_what_cannot_be_proved_is_named(net, options, message):
    with pytest.raises(ValueError, match=message):
        certify_network(net, GRID, THREAT, **options)


@pytest.mark.parametrize("pack", [TensorDataset, lambda x, y: Rows(lambda: TensorDataset(x, y))])
def test_a_group_counts_once(pack):
    copies = pack(X.repeat(3, 1), Y.repeat(3))
    certificate = certify_network(threshold(), copies, THREAT, groups=[*map(str, range(100))] * 3)
    assert (certificate.m, certificate.empirical) == (100, 0.2)
    assert "random row of a new group" in str(certificate)
    with pytest.raises(ValueError, match="groups="):
        certify_network(threshold(), copies, THREAT)


def test_neighbours_are_certified_but_not_on_their_own_rows():
    model = KNNModule(k=1).fit([[0.0], [1.0]], [0, 1])
    certificate = certify_network(model, GRID, Threat("l1", 0.1))
    assert (certificate.empirical, certificate.verifier) == (0.2, "geometry")
    with pytest.raises(ValueError, match="trained on 50 of the 50"):
        certify_network(model.fit(X, Y), (X[::2], Y[::2]), THREAT)


def test_a_pipeline_on_a_data_frame_with_text():
    frame = pd.DataFrame({"size": X[:, 0].double(), "town": ["a", "b", "b", "a"] * 25})
    labels = np.array(["no", "yes"])[Y]
    encode = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    model = make_pipeline(encode, LogisticRegression(tol=1e-8)).fit(frame, labels)
    threat = Threat.from_budgets({"size": {"up": 0.1}})
    certificate = certify_network(model, (frame, pd.Series(labels)), threat)
    assert certificate.bound == pytest.approx(binomial_bound(10, 100))
    assert "LogisticRegression" in certificate.subject
    whole = frame.assign(label=labels)
    assert certify_network(model, whole, threat, target_key="label") == certificate


def test_a_smoothed_models_bound_pays_for_alpha(monkeypatch):
    smoothed, threat = SmoothedModule(threshold(), 0.1, alpha=0.1, samples=300), Threat("l2", 0.1)
    certificate = certify_network(smoothed, GRID, threat)
    unproved = round(100 * certificate.empirical)
    assert 18 <= unproved < 35
    assert certificate.bound == pytest.approx(binomial_bound(unproved, 100) / 0.9)
    assert "1 - alpha" in " ".join(str(certificate).split())
    monkeypatch.setattr(row_chunks, "_CHUNK_ROWS", 100)  # Each row's noise follows its position.
    assert certify_network(smoothed, GRID, threat) == certificate


def as_polars(x):
    return pytest.importorskip("polars").DataFrame(x, schema=["a", "b"], orient="row")


def downcast(x):
    return pd.DataFrame(x, columns=["a", "b"]).astype({"a": "float32", "b": "int8"})


@pytest.mark.slow
@pytest.mark.parametrize("pack", [sparse.csr_matrix, sparse.coo_array, as_polars, downcast])
def test_rows_reach_the_model_in_the_users_container(pack):
    x = np.column_stack([X[:, 0].double(), np.arange(100) % 3])
    ends = pack(np.array([[0.0, 1], [1, 1]]))
    model = DecisionTreeClassifier().fit(ends, [0, 1])
    certificate = certify_network(model, (pack(x), Y), THREAT)
    assert certificate.bound == pytest.approx(binomial_bound(20, 100))


def test_a_polars_frame_that_holds_its_labels():
    frame = as_polars(np.column_stack([X[:, 0].double(), Y]))
    model = DecisionTreeClassifier().fit(frame[[0, 99]].select("a"), [0.0, 1.0])
    assert certify_network(model, frame, THREAT, target_key="b").empirical == 0.2


class Resized(nn.Module):
    """One output of this resize reads another pixel in float32 than in float64."""

    def __init__(self):
        super().__init__()
        self.resize = nn.Upsample(size=46, mode="nearest")
        sources = [self.resize(torch.arange(28, dtype=t)[None, None])[0, 0] for t in FLOATS]
        at = int((sources[0] != sources[1]).nonzero()[0])
        self.real, self.other = (int(source[at]) for source in sources)
        self.head = nn.Linear(46, 2)
        self.head.weight.data = torch.zeros(2, 46)
        self.head.weight.data[1, at] = 1
        self.head.bias.data = torch.tensor([0.0, -0.5])

    def forward(self, x):
        return self.head(self.resize(x[:, None])[:, 0])

    def rows(self):
        x = torch.rand(60, 28)
        x[:, self.real] = 0.55
        x[:, self.other] = 0.9
        return x


class Copied(nn.Linear):
    """A step at 0.9, through a call that copies values out of the recording."""

    def __init__(self):
        super().__init__(3, 2)
        self.weight.data = torch.tensor([[0.0, 0, 0], [0.1, 0.1, -2]])
        self.bias.data = torch.tensor([0.0, 1.0])

    def forward(self, x):
        step = (self.weight.new_tensor(x)[:, :1] > 0.9).float()
        return super().forward(torch.cat([x, step], 1))

    def rows(self):
        return 0.86 + 0.02 * torch.rand(60, 2)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("kind", [Resized, Copied])
@pytest.mark.parametrize("vote", [None, "drawn", "exact"])
def test_a_network_that_a_naive_copy_gets_wrong_has_risk_1_or_is_refused(kind, vote):
    torch.manual_seed(0)
    net = kind()
    x, y = net.rows(), torch.ones(60, dtype=torch.int64)
    assert torch.equal(net(x).argmax(1), y)
    refused = pytest.raises(NoProofError) if kind is Copied else nullcontext()
    with refused:
        assert certificate_of(net, x, y, vote).empirical == 1


@pytest.mark.parametrize("vote", [None, "drawn", "exact"])
def test_every_certificate_catches_a_wrong_rule_in_the_graph(vote, monkeypatch):
    net = nn.Sequential(nn.Linear(1, 1), nn.LeakyReLU(0.5), threshold())
    net[0].weight.data.fill_(1)
    net[0].bias.data.fill_(-1)
    honest = certificate_of(net, X[::2], Y[::2], vote)
    assert honest.empirical == 0.5
    leaky = curves.leaky
    monkeypatch.setattr(curves, "leaky", lambda slope: leaky(slope / 2))
    with pytest.raises(CopyMismatchError):
        certificate_of(net, X[::2], Y[::2], vote)


def certificate_of(net, x, y, vote):
    threat = Threat("linf", 0.1)
    if vote is None:
        return certify_network(net, (x, y), threat)
    split = PacBayesDataModule(TensorDataset(x, y), bound_size="all")
    posterior = PosteriorModule(PriorModule(net, 1e-12, threat), data_free=True, vote_size=1)
    return certify(posterior, split, vote=vote, draws=60, progress=False)
