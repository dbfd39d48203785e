"""Torch's composite functions are translated as they compute, and spellings are bounded alike."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_robust import Threat
from lightning_robust.core.errors import UnsupportedOperation
from lightning_robust.networks.calling.margins import margins_of
from lightning_robust.networks.graph.evaluation import evaluate, mixes_examples
from lightning_robust.networks.graph.graph import trace_for_proof
from lightning_robust.networks.graph.precision import proof_like
from lightning_robust.networks.graph.rules import SIZED
from lightning_robust.networks.verification.prover import Prover
from lightning_robust.threat.region import Region
from tests.networks.verification.parts import Function, encoder_layer, of, shuffled

pytestmark = pytest.mark.filterwarnings("error:.*fall back")

attend = functional.scaled_dot_product_attention
LATER = torch.ones(4, 4, dtype=torch.bool).triu(1)
ADDED = torch.zeros(4, 4).double().masked_fill(LATER, -math.inf)
BIAS = torch.linspace(-1, 1, 16).double().view(4, 4)
MATRIX = torch.linspace(-2, 1, 32).double().view(4, 8).sin()


def padding(x):
    return torch.tensor([False, False, False, True]).expand(len(x), 4)


def heads(call, **options):
    def both(x, layer):
        output, weights = call(x, layer)
        return output if weights is None else torch.cat([output.flatten(1), weights.flatten(1)], 1)

    return of(both, lambda: shuffled(nn.MultiheadAttention(8, 2, batch_first=True, **options)))


def recurrent(kind, states=lambda x: None, **options):
    def run(x, rnn):
        output, last = rnn(x if rnn.batch_first else x.transpose(0, 1), states(x))
        parts = [output.transpose(0, 1) if rnn.batch_first else output]
        parts += last if isinstance(last, tuple) else [last]
        return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], 1)

    return of(run, lambda: kind(8, 3, **options))


def encoder(**options):
    return nn.TransformerEncoder(encoder_layer(), 2, nn.LayerNorm(8), **options)


# Each takes (N, 4, 8).
FUNCTIONS = {
    "causal": of(lambda x: attend(x, x, x, is_causal=True, scale=0.7)),
    "causal, fewer queries": of(lambda x: attend(x[:, :2], x, x, is_causal=True)),
    "boolean mask": of(lambda x: attend(x, x, x, ~LATER)),
    "empty row": of(lambda x: attend(x, x, x, LATER)),
    "added mask": of(lambda x: attend(x, x, x, ADDED + BIAS)),
    "varying mask": of(lambda x: attend(x, x, x, x[..., :4])),
    "constant query": of(lambda x: attend(MATRIX.expand(len(x), 4, 8), x, x)),
    "grouped": of(
        lambda x: attend(x.view(-1, 4, 4, 2), *x.view(-1, 2, 2, 4, 2).unbind(1), enable_gqa=True)
    ),
    "heads": heads(lambda x, m: m(x, x, x)),
    "heads, unaveraged": heads(lambda x, m: m(x, x, x, average_attn_weights=False), bias=False),
    "heads, other widths": heads(lambda x, m: m(x[:, :2], x[..., :3], x[..., 3:]), kdim=3, vdim=5),
    "heads, extra tokens": heads(
        lambda x, m: m(x, x, x, padding(x), attn_mask=LATER), add_bias_kv=True, add_zero_attn=True
    ),
    "heads, causal": heads(lambda x, m: m(x, x, x, None, False, ADDED, is_causal=True)),
    "heads, own masks": heads(
        lambda x, m: m(x, x, x, attn_mask=torch.stack([BIAS, ADDED]).repeat(len(x), 1, 1))
    ),
    "encoder layer": lambda: encoder_layer(norm_first=True, activation="gelu"),
    "encoder": encoder,
    "masked encoder": of(lambda x, m: m(x, ADDED), encoder),
    "padded encoder": of(
        lambda x, m: m(x, None, padding(x)), lambda: encoder(enable_nested_tensor=False)
    ),
    "decoder layer": of(
        lambda x, m: m(x[:, :2], x), lambda: nn.TransformerDecoderLayer(8, 2, 8, batch_first=True)
    ),
    "lstm": recurrent(nn.LSTM, num_layers=2, bidirectional=True, dropout=0.5),
    "projected lstm": recurrent(nn.LSTM, proj_size=2, bias=False, batch_first=True),
    "lstm, given states": recurrent(
        nn.LSTM, lambda x: (x[None, :, 0, :3], x.new_ones(1, len(x), 3))
    ),
    "gru": recurrent(nn.GRU, num_layers=2, bidirectional=True, batch_first=True),
    "rnn": recurrent(nn.RNN, lambda x: x[None, :, 1, :3]),
    "relu rnn": recurrent(nn.RNN, nonlinearity="relu", bias=False),
    "lstm cell": of(lambda x, m: torch.cat(m(x[:, 1], m(x[:, 0])), 1), lambda: nn.LSTMCell(8, 3)),
    "gru cell": of(lambda x, m: m(x[:, 1], m(x[:, 0])), lambda: nn.GRUCell(8, 3, bias=False)),
    "rnn cell": of(lambda x, m: m(x[:, 1], m(x[:, 0])), lambda: nn.RNNCell(8, 3)),
    "constant on the left": of(lambda x: MATRIX.T @ x + (BIAS[0] @ x)[:, None]),
    "vector on the right": of(lambda x: x @ MATRIX[0]),
    "added products": of(lambda x: torch.baddbmm(BIAS, x, x.mT, beta=2, alpha=-0.5)),
    "addmm": of(lambda x: torch.addmm(BIAS[0], x[:, 0], MATRIX.T)),
    "einsum of three": of(lambda x: torch.einsum("id,njd,nke->nki", MATRIX, x, x)),
    "einsum, implicit": of(lambda x: torch.einsum("...ij,kj", [x, MATRIX])),
    "einsum, elementwise": of(lambda x: torch.einsum("nij, nij -> nj", x, x.tanh())),
    "powers": of(lambda x: 2**x + x**5 + x.abs() ** 1.5 + (x + 9) ** -2 + 3 / (x - 9) + x**0),
    "logarithms": of(lambda x: x.expm1() + x.abs().log1p() + functional.logsigmoid(x)),
    "deviations": of(
        lambda x: x.std(1) + sum(torch.var_mean(x, 1, correction=0)) + x.var(1, False)
    ),
    "norms": of(
        lambda x: x.norm(1, 2) + torch.linalg.norm(x, dim=2) + torch.linalg.vector_norm(x, 3, -1)
    ),
    "unit length": of(lambda x: functional.normalize(x, 1) + functional.normalize(x, eps=2.0)),
    "cosine": of(lambda x: functional.cosine_similarity(x, MATRIX, -1)),
    "running instance norm": lambda: shuffled(nn.InstanceNorm1d(4, track_running_stats=True)),
    "rms norm": lambda: shuffled(nn.RMSNorm([4, 8], 0.1)),
    "activations": of(lambda x: functional.glu(functional.celu(x, 0.4))),
    "where": of(lambda x: torch.where(MATRIX > 0, x, 2 * x).where(MATRIX < 0.9, 3.0).tril()),
    "extremes of two": of(lambda x: torch.max(x, x.flip(1)) + x.min(MATRIX) * x.max(2, True)[0]),
    "empty parts": of(lambda x: torch.cat([x.new_zeros(0), x[:, :0].flip(2), x], 1)),
    "other bases": of(lambda x: x.exp2() + (x + 9).log2() + (x + 9).log10()),
    "gather": of(lambda x: x.gather(2, LATER.long().expand(len(x), 4, 4)).tile(2).swapdims(1, 2)),
    "patches": of(lambda x: functional.unfold(x.unfold(2, 4, 2).tensor_split(2, 1)[1], 2, 1, 1)),
    "gates that are no activation": of(
        lambda x: x * (x.erf() + 2) + x * (x + 1).sigmoid() + x * (1 + (x + x**3).tanh())
    ),
    "scaled gates": of(lambda x: 3 * x * (1.7 * x).sigmoid() + x * (2 + 2 * (x / 3).erf())),
    "sums on the wrong axis": of(
        lambda x: (
            (s := x[..., :4]) / s.norm(dim=2)[:, None] + (e := s.exp()) / e.sum(1).unsqueeze(2)
        )
    ),
    "lerp": of(lambda x: torch.lerp(x, MATRIX, x.flip(1))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_graph_computes_what_torch_does_and_its_bounds_close_on_it(name):
    torch.manual_seed(0)
    net = Function(lambda x, part: part(x).flatten(1), FUNCTIONS[name]()).double().eval()
    x, other = torch.randn(2, 3, 4, 8).double()
    graph = trace_for_proof(net, x, proof_like(x))
    with torch.no_grad():
        torch.testing.assert_close(evaluate(graph, other), net(other), rtol=1e-9, atol=1e-9)
        y = torch.arange(3)
        exact = margins_of(net(x), y)
        nearby = [margins_of(net(x + 1e-4 * torch.randn_like(x).sign()), y) for _ in range(4)]
    assert not mixes_examples(graph)
    proved = Prover(net, "linear").margins(Region(x, Threat("linf", 1e-4)), y)
    assert all((proved <= margins).all() for margins in nearby)
    torch.testing.assert_close(proved, exact, rtol=0.01, atol=0.1)


def by_hand(scores, v, shift=False):
    terms = (scores - scores.amax(-1, keepdim=True) if shift else scores).exp()
    return terms / terms.sum(-1, keepdim=True) @ v


def centered(x):
    return x - x.mean(-1, keepdim=True)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


# Each takes (N, 4, 8), and the first of a kind is torch's own.
SPELLINGS = {
    "square": [torch.square, lambda x: x**2, lambda x: x * x, lambda x: x.clone().pow_(2.0)],
    "gelu": [
        functional.gelu,
        lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x: x * ((x / torch.tensor(2.0).sqrt()).erf() + 1) * torch.tensor(0.5),
    ],
    "tanh gelu": [
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0)))),
        lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    ],
    "silu": [functional.silu, lambda x: x * x.sigmoid(), lambda x: (2 * x.sigmoid()) * (x / 2)],
    "attention": [
        lambda x: attend(x, x.flip(2), -x, is_causal=True, scale=1.0),
        lambda x: (x @ x.flip(2).mT + ADDED).softmax(-1) @ -x,
        lambda x: torch.bmm(torch.bmm(x, x.flip(2).mT).masked_fill(LATER, -1e9).softmax(2), -x),
        lambda x: (
            ((x @ x.flip(2).mT * 2).masked_fill(LATER, torch.finfo().min) / 2)
            .view(-1, 1, 4, 4)
            .softmax(-1)
            .view(-1, 4, 4)
            @ -x
        ),
        lambda x: torch.einsum(
            "nij,njd->nid", (torch.einsum("nid,njd->nij", x, x.flip(2)) + ADDED).softmax(-1), -x
        ),
        lambda x: by_hand(x @ x.flip(2).mT + ADDED, -x),
        lambda x: by_hand(x @ x.flip(2).mT + ADDED, -x, shift=True),
    ],
    "layer norm": [
        lambda x: functional.layer_norm(x, [8]),
        lambda x: centered(x) / (x.var(-1, False, True) + 1e-5).sqrt(),
        lambda x: 0.5 * (2 * centered(x) / torch.sqrt(mean_square(centered(x)) + 1e-5)),
        lambda x: (centered(x) * centered(x)).mean(2, True).add(1e-5).rsqrt() * centered(x),
        lambda x: functional.instance_norm(x),
    ],
    "rms norm": [
        lambda x: functional.rms_norm(x, [8], eps=1e-6),
        lambda x: x * torch.rsqrt(mean_square(x) + 1e-6),
        lambda x: x / (x.norm(dim=-1, keepdim=True) * 8**-0.5 + 1e-6),
        lambda x: functional.normalize(x, dim=-1) * 8**0.5,
        lambda x: x / x.abs().pow(2).mean(2, True).pow(0.5).clamp(1e-12).expand_as(x),
        lambda x: x / x.norm(dim=2)[..., None] * 8**0.5,
        lambda x: x / (x.square().mean(2) + 1e-6).sqrt().unsqueeze(2),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["intervals", "linear"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_one_operation_are_bounded_alike(name, method):
    torch.manual_seed(0)
    first, last = nn.Linear(8, 8).double(), nn.Linear(32, 3).double()
    region, y = Region(torch.randn(3, 4, 8).double(), Threat("linf", 0.03)), torch.arange(3)
    found = [
        Prover(Function(lambda x, a, b, f=f: b(f(a(x)).flatten(1)), first, last), method).margins(
            region, y
        )
        for f in SPELLINGS[name]
    ]
    assert found[0].min() > -10
    for margins in found[1:]:
        torch.testing.assert_close(margins, found[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: (x @ x.T).softmax(-1) @ x,
        lambda x: attend(x[None], x[None], x[None], is_causal=True)[0],
        lambda x, rnn=nn.GRU(4, 4): rnn(x)[0],  # noqa: B008
        lambda x: x / x.norm(),
        lambda x: x + functional.one_hot(x[:, 0].flip(0).long(), 4),
    ],
)
def test_attending_to_the_other_examples_is_refused(mix):
    net = Function(lambda x, fc: fc(mix(x)), nn.Linear(4, 2))
    with pytest.raises(UnsupportedOperation, match="rest of the batch"):
        Prover(net).proves(Region(torch.rand(3, 4), Threat("linf", 0.01)), torch.zeros(3).long())


def test_an_encoder_that_drops_padded_tokens_only_without_gradients_is_refused():
    net = Function(lambda x, m: m(x, None, padding(x)).mean(1), encoder())
    with pytest.raises(UnsupportedOperation, match="enable_nested_tensor=False"):
        trace_for_proof(net.eval(), torch.rand(2, 4, 8), torch.zeros(()).double())


def test_examples_share_a_program_only_if_their_constants_are_repeats():
    def tape(count, state):
        x = torch.rand(count, 2)
        return trace_for_proof(lambda x: x + state(count), x, proof_like(x)).tape

    def own(count):
        return torch.arange(2.0 * count).view(count, 2)

    def shared(count):
        return own(1).repeat(count, 1)

    assert tape(1, shared).same_as(tape(3, shared), SIZED)
    assert not tape(1, own).same_as(tape(3, own), SIZED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_takes_torchs_own_default_eps(dtype):
    x = torch.full((1, 2), 1e-3, dtype=dtype)
    graph = trace_for_proof(lambda x: functional.rms_norm(x, [2]), x, proof_like(x))
    torch.testing.assert_close(
        evaluate(graph, x.double()), graph.logits.double(), rtol=0.01, atol=0
    )


@pytest.mark.slow
def test_both_of_hugging_faces_spellings_of_a_vision_transformer_are_bounded_alike():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_labels": 3}
    sizes |= {"image_size": 4, "patch_size": 2, "num_hidden_layers": 1, "initializer_range": 0.3}
    found = []
    for attention, activation in (("sdpa", "gelu_pytorch_tanh"), ("eager", "gelu_new")):
        torch.manual_seed(0)
        options = {"attn_implementation": attention, "hidden_act": activation}
        net = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, **options))
        x, y = torch.rand(3, 3, 4, 4), torch.arange(3)
        found.append(Prover(net).margins(Region(x, Threat("linf", 0.002)), y))
    clean = margins_of(net.eval()(x).logits, y)
    assert ((clean - 0.5 <= found[0]) & (found[0] <= clean)).all()
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=1e-6)
