"""A threshold at 0.5 on 100 points, whose astuteness at radius r is exactly 1 - 2r."""

import torch
from torch import nn

from lightning_robust import Threat

X = (torch.arange(100)[:, None] + 0.5) / 100
Y = (X[:, 0] > 0.5).long()
THREAT = Threat("linf", 0.1)
ASTUTE = (X[:, 0] - 0.5).abs() > 0.1


def threshold(outputs=2, slope=1.0):
    """Its last output is slope * (x - 0.5), and any other is 0."""
    layer = nn.Linear(1, outputs)
    layer.weight.data, layer.bias.data = torch.zeros(outputs, 1), torch.zeros(outputs)
    layer.weight.data[-1], layer.bias.data[-1] = slope, -slope / 2
    return layer


class Then(nn.Module):
    """A network, and a function of its output."""

    def __init__(self, net, tail):
        super().__init__()
        self.net, self.tail = net, tail

    def forward(self, x):
        return self.tail(self.net(x))
