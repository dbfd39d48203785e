"""`linear` beside auto_LiRPA's CROWN, on two-layer vision transformers trained here on MNIST."""

import copy
from functools import partial

import torch
from bench_verification import crown
from harness import Job, Outcome, Row, Target
from torch import Tensor, nn

from lightning_robust import PGD, Threat, load_mnist
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region

WIDTH = 32
HEADS = 2
PATCH = 7
TOKENS = (28 // PATCH) ** 2
EPOCHS = 2
IMAGES = 25


class TokenBatchNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Block(nn.Module):
    """Attention is written out, since auto_LiRPA cannot read torch's own layers."""

    def __init__(self, norm: type[nn.Module], activation: type[nn.Module]) -> None:
        super().__init__()
        self.norm = norm(WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkv")
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            norm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), activation(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (
            layer(normed).reshape(-1, TOKENS, HEADS, WIDTH // HEADS).transpose(1, 2)
            for layer in self.projections
        )
        weights = (q @ k.transpose(2, 3) * (WIDTH // HEADS) ** -0.5).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(-1, TOKENS, WIDTH))
        return x + self.mlp(x)


class VisionTransformer(nn.Module):
    def __init__(self, norm: type[nn.Module], activation: type[nn.Module]) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(0.5 * torch.randn(1, TOKENS, WIDTH))
        self.blocks = nn.Sequential(Block(norm, activation), Block(norm, activation), norm(WIDTH))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patches(x).reshape(-1, WIDTH, TOKENS).transpose(1, 2) + self.positions
        return self.head(self.blocks(tokens).mean(1))


def trained(norm: type[nn.Module], activation: type[nn.Module], x: Tensor, y: Tensor) -> nn.Module:
    """By plain cross-entropy, which favours neither verifier."""
    torch.manual_seed(0)
    net = VisionTransformer(norm, activation)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(y)).split(128)]
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return net.eval()


def linear(norm: type[nn.Module], activation: type[nn.Module], radius: float, job: Job) -> Outcome:
    """Proofs alone on both sides. An attack then checks ours."""
    training, test = load_mnist(job.data_dir / "mnist")
    net = trained(norm, activation, *training[:])
    x, y = test[: job.scaled(IMAGES)]
    threat = Threat("linf", radius, (0, 1))
    ours = job.ours(lambda: Prover(net, "linear").proves(Region(x, threat), y))
    unbroken = net(PGD(threat)(net, x, y)).argmax(1) == y
    note = f"{unbroken.sum()} not broken by PGD, {ours.sum()} proved"
    try:
        peer = as_peer(net, x[:1])
    except ImportError:
        note += "; auto_LiRPA cannot be imported"
    else:
        theirs = job.baseline(partial(one_by_one, peer, x, y, radius))
        job.figures["lead"] = int(ours.sum() - theirs.sum())
        note += f", and {theirs.sum()} by auto_LiRPA, of which we miss {(theirs & ~ours).sum()}"
    return Outcome(f"{len(y)} images", bool(unbroken[ours].all()), note)


def as_peer(net: nn.Module, x: Tensor) -> nn.Module:
    """auto_LiRPA reads GELU only as a module of its own."""
    from auto_LiRPA import BoundedModule
    from auto_LiRPA.operators.gelu import GELU

    net = copy.deepcopy(net)
    for block in net.blocks[:2]:
        if isinstance(block.mlp[2], nn.GELU):
            block.mlp[2] = GELU()
    return BoundedModule(net, x, bound_opts={"conv_mode": "matrix", "fixed_reducemax_index": True})


@torch.no_grad()
def one_by_one(peer: nn.Module, x: Tensor, y: Tensor, radius: float) -> Tensor:
    proved = []
    for image, label in zip(x.split(1), y.split(1), strict=True):
        peer(image)  # Its softmax takes off the score that was greatest in the latest forward.
        proved.append(crown(peer, image, label, radius, 1))
    return torch.cat(proved)


# The radii were chosen on training images, near where our proofs begin to fail.
ROWS = [
    Row(
        f"transformer-{name}",
        f"`linear`, a vision transformer with {title}, at {radius}",
        partial(linear, norm, activation, radius),
        [Target("as many as auto_LiRPA", "lead", at_least=0)],
        ["mnist"],
    )
    for name, title, norm, activation, radius in [
        ("layer-norm", "LayerNorm and GELU", nn.LayerNorm, nn.GELU, 0.004),
        ("batch-norm", "BatchNorm and ReLU", TokenBatchNorm, nn.ReLU, 0.012),
    ]
]
