"""Certified training follows every supported operation, in train mode."""

import pytest
import torch
from torch import nn

from lightning_robust import CertifiedTraining, Threat, margin_bounds, verify
from lightning_robust.networks.calling.margins import margins_of
from tests.callbacks.users import Classifier, loader, trainer
from tests.networks.verification.parts import HEADS, LAYERS, Function, conv, encoder_layer

OUTSIDE_THEIR_DOMAIN = {
    "pole": lambda: Function(lambda x: 1 / x + x**-2),
    "edge": lambda: Function(lambda x: (x + 3).sqrt() + (x + 3).log() + (x + 3).rsqrt()),
    "overflow": lambda: Function(lambda x: (5 * x).exp()),
    "zero length": lambda: Function(
        lambda x: x / x.norm(dim=3, keepdim=True) + x.std(1, True, True)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS | OUTSIDE_THEIR_DOMAIN)
def test_bounds_have_finite_gradients_at_any_radius(name, device):
    torch.manual_seed(0)
    layer = (LAYERS | OUTSIDE_THEIR_DOMAIN)[name]()
    net = nn.Sequential(conv(), layer, HEADS[0]()).to(device)
    x, y = torch.rand(6, 2, 4, 4).to(device), torch.arange(6).to(device) % 3
    for radius in (0, 0.01, 30):
        net.zero_grad()
        bounds = margin_bounds(net, x, y, Threat("linf", radius))
        nn.functional.cross_entropy(-bounds, y).backward()
        assert bounds.isfinite().all()
        assert all(w.grad is None or w.grad.isfinite().all() for w in net.parameters())
        assert radius > 1 or net[0].weight.grad.any()
    if name in LAYERS:
        clean = margins_of(net.eval()(x), y).nan_to_num(posinf=0)
        bounds = margin_bounds(net, x, y, Threat("linf", 0))
        torch.testing.assert_close(bounds, clean, rtol=0, atol=1e-4)


class Sequences(nn.Module):
    """Two tokens of four numbers, and a code."""

    def __init__(self):
        super().__init__()
        self.embed, self.table = nn.Linear(4, 8), nn.Embedding(2, 8)
        self.encoder, self.rnn = encoder_layer(norm_first=True), nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        tokens = self.embed(x[:, :8].view(-1, 2, 4)) + self.table(x[:, 8:].long())
        return self.head(self.rnn(self.encoder(tokens))[1][0])


@pytest.mark.slow
def test_certified_training_makes_attention_and_a_recurrent_layer_provable():
    torch.manual_seed(0)
    y = torch.arange(64) % 2
    x = torch.cat([torch.rand(64, 8) + 2 * y[:, None] - 1.5, torch.randint(2, (64, 1))], 1)
    threat = Threat.from_budgets(dict.fromkeys(range(8), 0.2))
    module = Classifier(Sequences())
    module.configure_optimizers = lambda: torch.optim.Adam(module.parameters(), 0.02)
    assert verify(module, x, y, threat, method="intervals").lower == 0
    trainer(CertifiedTraining(threat), max_epochs=25).fit(module, loader(x, y))
    assert verify(module, x, y, threat, method="intervals").lower > 0.9
