import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from lightning_robust import PacBayesDataModule, PosteriorModule
from tests import toys


class Generated(Dataset):
    def __init__(self, example, count=50):
        self.example, self.count = example, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.example(row)


class Seen(pl.Callback):
    def __init__(self):
        self.train, self.validation = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.train += batch[0].tolist()

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.validation += batch[0].tolist()


def rows(dataset):
    return sorted(x.tolist() for x, _ in dataset)


def test_the_split_is_a_seeded_partition():
    data = toys.split()
    assert len(data.bound_set) == 120
    assert sorted(data.bound_set.indices + data.prior_set.indices) == list(range(300))
    assert data.bound_set.indices == toys.split().bound_set.indices
    assert data.bound_set.indices != toys.split(seed=1).bound_set.indices


def test_each_stage_sees_its_own_part_and_only_the_prior_is_augmented():
    untouchable = Generated(lambda row: pytest.fail("the test set was read"))
    data = PacBayesDataModule(toys.blobs(), untouchable, 120, augment=torch.neg)
    first, second = Seen(), Seen()
    prior = toys.fitted(toys.new_prior(), data, 1, callbacks=first, num_sanity_val_steps=0)
    toys.fitted(PosteriorModule(prior), data, 1, callbacks=second)
    assert sorted((-torch.tensor(first.train)).tolist()) == rows(data.prior_set)
    assert sorted(first.validation) == sorted(second.train) == rows(data.bound_set)


@pytest.mark.filterwarnings("ignore:.*length of")
def test_a_users_own_module_never_sees_s():
    class Pretrain(pl.LightningModule):
        def training_step(self, batch): ...
        def validation_step(self, batch): ...
        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    data, seen = toys.split(), Seen()
    toys.fitted(Pretrain(), data, 1, callbacks=seen)
    assert (sorted(seen.train), seen.validation) == (rows(data.prior_set), [])


X, Y = toys.blobs(50).tensors
BLOBS = TensorDataset(X, Y)
PIXELS = torch.randint(256, (300, 64), generator=torch.Generator().manual_seed(0)) / 255


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (ConcatDataset([BLOBS, BLOBS]), "more than once"),
        (Subset(BLOBS, [*range(50), 0]), "more than once"),
        (TensorDataset(X.repeat(2, 1), Y.repeat(2)), "no chance"),
        (TensorDataset(*BLOBS[[0, *range(len(X))]]), "1 row equal to others, which is no chance"),
        (TensorDataset(PIXELS.repeat(2, 1), Y.repeat(12)), "no chance"),
        (Generated(lambda row: (X[row] + torch.randn(4), Y[row])), "changes between reads"),
        (TensorDataset(X.where(X < 1, torch.nan), Y), "NaN"),
        (TensorDataset(X, 2 * Y - 1), "±1"),
        (TensorDataset(X.long(), Y), "float"),
        (TensorDataset(X[:0], Y[:0]), "empty"),
        (TensorDataset(X[:10], Y[:10]), "S′ would be empty"),
        (TensorDataset(X), "pair"),
        (Generated(lambda row: ("text", 0)), "a tensor and a class index"),
        (Generated(lambda row: (torch.zeros(1 + row), 0)), "shape"),
        (Generated(lambda row: (torch.zeros(3, 224, 224), 0), 10**6), "limits"),
        (DataLoader(BLOBS), "Dataset"),
    ],
)
def test_refusals(dataset, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        PacBayesDataModule(dataset, bound_size=10)


def test_an_empty_s_is_refused():
    with pytest.raises(ValueError, match="bound_size"):
        toys.split(bound_size=0)


def test_equal_rows_in_discrete_data_are_no_overlap():
    x = torch.randint(4, (500, 3), generator=torch.Generator().manual_seed(0)) / 3
    with pytest.warns(UserWarning, match="train_set holds 436 rows equal to others. C"):
        data = PacBayesDataModule(TensorDataset(x, (x[:, 0] > 0.5).long()), bound_size=100)
    assert len(data.prior_set) == 400


def test_a_finished_posterior_does_not_leave_the_loaders_serving_s():
    data = toys.split()
    toys.trained_posterior(data)
    served = torch.cat([x for x, _ in data.train_dataloader()])
    assert (sorted(served.tolist()), data.val_dataloader()) == (rows(data.prior_set), [])


def test_a_last_batch_of_one_does_not_break_batch_norm():
    net = toys.network(2, torch.nn.BatchNorm1d(8))
    prior = toys.fitted(toys.new_prior(net), toys.split(bound_size=119), 1)
    assert prior.picked.net[1].num_batches_tracked == 6
