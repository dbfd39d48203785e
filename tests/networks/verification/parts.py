"""Layers from (N, 2, 4, 4) to the same shape, one for each kind of supported operation."""

import torch
from torch import nn
from torch.nn import functional


class Function(nn.Module):
    """A forward written by hand, around some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def residual(x, conv):
    out = conv(x)
    out += x
    return out.relu_()


def shuffled(layer):
    """With statistics and scales that are far from their neutral defaults."""
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if "var" in name else tensor.normal_()
    return layer


def conv(**options):
    return nn.Conv2d(2, 2, 3, padding=1, **options)


def halved_then(layer):
    return nn.Sequential(nn.Conv2d(2, 2, 2, 2), layer)


def of(function, *layers):
    return lambda: Function(function, *(layer() for layer in layers))


def on_tokens(function, *layers):
    """A function of (N, 4, 8): four tokens."""
    return of(lambda x, *built: function(x.reshape(-1, 4, 8), *built).reshape(x.shape), *layers)


def in_two_steps(kind):
    return of(
        lambda x, rnn: rnn(x.flatten(2))[0].view_as(x), lambda: kind(16, 16, batch_first=True)
    )


def attention_by_hand(x, fc):
    q, k, v = fc(x).chunk(3, -1)
    scores = (q @ k.transpose(1, 2) / 3).masked_fill(torch.ones(4, 4).triu(1).to(x) > 0, -torch.inf)
    return scores.softmax(-1) @ v


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, **options)


LAYERS = {
    "attention": on_tokens(attention_by_hand, lambda: nn.Linear(8, 24)),
    "fused attention": of(lambda x: functional.scaled_dot_product_attention(x, x.flip(2), -x)),
    "encoder layer": on_tokens(lambda x, layer: layer(x), encoder_layer),
    "einsum": of(lambda x: torch.einsum("ncij,nckj->ncki", x, x.tanh())),
    "log softmax": lambda: nn.LogSoftmax(2),
    "log sum": of(lambda x: x - x.logsumexp((1, 3), keepdim=True)),
    "lstm": in_two_steps(nn.LSTM),
    "gru": in_two_steps(nn.GRU),
    "gelu by hand": of(lambda x: x / 2 * (1 + (0.7978846 * (x + 0.044715 * x**3)).tanh())),
    "square": of(lambda x: x**2),
    "cube": of(lambda x: x.tanh() ** 3),
    "exp": of(lambda x: (2 * x.tanh()).exp()),
    "roots": of(lambda x: (x * x + 0.1).sqrt() - (x.abs() + 0.5).rsqrt()),
    "log": of(lambda x: (x.relu() + 0.1).log()),
    "quotient": of(lambda x: x / (-1 - x.roll(1, 3).square())),
    "variance": of(lambda x: x - x.var(3, keepdim=True) + (x.norm(dim=2, keepdim=True) + 1).log()),
    "unit length": of(lambda x: functional.normalize(x, dim=3)),
    "rms norm": lambda: shuffled(nn.RMSNorm(4)),
    "instance norm": lambda: shuffled(nn.InstanceNorm2d(2, affine=True)),
    "minimum": of(lambda x: torch.minimum(x.erf(), x.amin(3, keepdim=True) + 0.3)),
    "embedding": of(
        lambda x, table: x + table((2.6 * x[..., 0].sigmoid()).long()), lambda: nn.Embedding(3, 4)
    ),
    "conv": conv,
    "grouped conv": lambda: conv(groups=2, bias=False, padding_mode="reflect"),
    "dilated conv": lambda: nn.Conv2d(2, 2, 3, padding=2, dilation=2),
    "conv1d": of(lambda x, c: c(x.flatten(2)).view_as(x), lambda: nn.Conv1d(2, 2, 3, padding=1)),
    "transposed conv": lambda: halved_then(nn.ConvTranspose2d(2, 2, 4, 2, 1)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(conv()),
    "batch norm": lambda: shuffled(nn.BatchNorm2d(2)),
    "sync batch norm": lambda: shuffled(nn.SyncBatchNorm(2)),
    "layer norm": lambda: shuffled(nn.LayerNorm([4, 4])),
    "group norm": lambda: shuffled(nn.GroupNorm(2, 2)),
    "leaky relu": lambda: nn.LeakyReLU(0.3, inplace=True),
    "prelu": lambda: shuffled(nn.PReLU(2)),
    "tanh gelu": lambda: nn.GELU("tanh"),
    "softplus": lambda: nn.Softplus(3),
    "softmax": lambda: nn.Softmax(1),
    "max pool": lambda: nn.MaxPool2d(3, 1, 1),
    "average pool": lambda: nn.AvgPool2d(3, 1, 1),
    "negative divisor": lambda: nn.AvgPool2d(3, 1, 1, divisor_override=-4),
    "adaptive pools": lambda: nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(4)),
    "nearest": lambda: halved_then(nn.Upsample(scale_factor=2)),
    "bilinear": lambda: halved_then(nn.Upsample(scale_factor=2, mode="bilinear")),
    "dense": lambda: nn.Linear(4, 4),
    "matmul": of(lambda x, fc: x.clone().clamp_(0.2, 0.7) @ fc.weight, lambda: nn.Linear(4, 4)),
    "residual": of(residual, conv),
    "branches": of(lambda x, layer: x - 2 * torch.tanh(layer(x)), conv),
    "gate": of(lambda x, layer: x * layer(x).sigmoid(), conv),
    "scaling": of(lambda x: (0.5 - x) / torch.tensor([0.2, -3.0]).view(2, 1, 1)),
    "mask": of(lambda x: x * torch.tensor([True, False, True, True])),
    "moves": of(lambda x: torch.cat([x[:, 1:], -x[:, :1]], dim=1).transpose(2, 3).flip(2)),
    "padding": of(lambda x: functional.pad(x[..., 1:], (1, 0), value=0.3)),
    "mean": of(lambda x: x.mean(1, keepdim=True) * torch.ones(2, 1, 1)),
    "maximum": of(lambda x: torch.maximum(x.abs(), x.amax(3, keepdim=True).roll(1, 2))),
    "casts": of(lambda x: x.to(x.device).double().type_as(x).contiguous()),
    "unread output": of(lambda x: (x.sin().sort(), x)[1]),
    **{
        name: getattr(nn, name)
        for kind in (
            ("ReLU", "ReLU6", "ELU", "SELU", "GELU", "SiLU", "Mish", "Tanh", "Sigmoid"),
            ("Hardswish", "Hardsigmoid", "Hardtanh", "Dropout", "Dropout2d", "AlphaDropout"),
        )
        for name in kind
    },
}
HEADS = [
    lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 3)),
    lambda: nn.Sequential(nn.Conv2d(2, 3, 4), nn.Flatten()),
    of(lambda x, fc: fc(x.reshape(x.size(0), -1)).log_softmax(1), lambda: nn.Linear(32, 3)),
]
