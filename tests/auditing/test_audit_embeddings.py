import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_robust.auditing.embeddings import audit_embeddings

Y = torch.arange(40) % 2
X = torch.randn(40, 2, generator=torch.Generator().manual_seed(0)) + 6 * Y[:, None]
QUICK = {"k": 1, "logger": False}


def test_radii_are_in_feature_space_and_the_report_says_so():
    plain = audit_embeddings(nn.Identity(), TensorDataset(X, Y), **QUICK)
    named = list(zip(X, ["a", "b"] * 20, strict=True))
    stretched = audit_embeddings(lambda x: 8 * x, named, batch_size=7, **QUICK)
    torch.testing.assert_close(stretched.radii["1-NN"].lower, 8 * plain.radii["1-NN"].lower)
    assert "in feature space" in str(plain)
    assert "feature space" in plain.figure.axes[0].get_title()
    assert sorted(plain.rows.row) == list(range(40))


def test_the_encoder_stays_frozen():
    encoder = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())
    audit_embeddings(encoder, TensorDataset(X, Y), **QUICK)
    assert encoder.training
    assert encoder[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [
        (lambda x: {"features": x}, "must return a tensor"),
        (lambda x: x.repeat(1, 10_001), "limit"),
        (lambda x: x * torch.nan, "no numeric column"),
    ],
)
def test_unusable_features_are_refused(encoder, cause):
    with pytest.raises(ValueError, match=cause):
        audit_embeddings(encoder, TensorDataset(X, Y), **QUICK)
