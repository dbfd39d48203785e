"""Torch's attention layers, written in its simpler functions."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_robust.networks.graph.idioms import Value
from lightning_robust.networks.graph.nodes import Node
from lightning_robust.networks.graph.translation import (
    Site,
    UnsupportedArguments,
    require,
)


def scaled_dot_product_attention(
    site: Site,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> list[Node]:
    require(site.training or not dropout_p, "its dropout stays random in eval mode")

    def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if enable_gqa:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None and isinstance(attn_mask, Value):
            scores = scores + mask
            mask = None
        masks = [] if mask is None else [~mask if mask.dtype == torch.bool else mask]
        return _weights(scores, masks, is_causal, spares_empty_rows=True) @ value

    return site.expand(attention, *map(site.varying, (query, key, value)), attn_mask)


def multi_head_attention(
    site: Site,
    query: Any,
    key: Any,
    value: Any,
    embed_dim: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    is_causal: bool,
    use_separate_proj_weight: bool,
    q_proj_weight: Tensor,
    k_proj_weight: Tensor,
    v_proj_weight: Tensor,
    static_k: Tensor | None,
    static_v: Tensor | None,
    average_attn_weights: bool,
) -> list[Node]:
    """`functional.multi_head_attention_forward`, with its arguments as it hands them over."""
    require(site.training or not (training and dropout_p), "its dropout stays random in eval mode")
    require(static_k is None and static_v is None, "it has static keys or values")
    weights = [q_proj_weight, k_proj_weight, v_proj_weight]
    others = (in_weight, in_bias, bias_k, bias_v, out_weight, out_bias, key_padding_mask, attn_mask)
    if any(isinstance(part, Value) for part in (*weights, *others)):
        raise UnsupportedArguments("its masks or weights depend on the input")
    if in_weight is not None and not use_separate_proj_weight:
        weights = list(in_weight.chunk(3))
    biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
    # On one of torch's paths, the hint takes the mask's place.
    is_causal = is_causal and key_padding_mask is None and not need_weights

    def by_head(x: Tensor, weight: Tensor, bias: Tensor | None, extra: list[Tensor]) -> Tensor:
        """(examples, heads, tokens, width), from (tokens, examples, width)."""
        x = functional.linear(x, weight, bias)
        if extra:
            x = torch.cat([x, *(token.expand(1, *x.shape[1:]) for token in extra)])
        return x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)

    def attention(*sequences: Tensor) -> tuple[Tensor, Tensor | None]:
        is_batched = sequences[0].ndim == 3
        batches = [x if is_batched else x.unsqueeze(1) for x in sequences]
        zeros = [out_weight.new_zeros(embed_dim)] if add_zero_attn else []
        extras = [[], *(zeros if bias is None else [bias, *zeros] for bias in (bias_k, bias_v))]
        q, k, v = map(by_head, batches, weights, biases, extras)

        masks = []
        if attn_mask is not None and not is_causal:
            masks.append(attn_mask.unflatten(0, (-1, heads)) if attn_mask.ndim == 3 else attn_mask)
        if key_padding_mask is not None:
            masks.append(key_padding_mask.reshape(len(q), 1, 1, -1))
        masks = [functional.pad(mask, (0, len(extras[1]))) for mask in masks]
        scores = q @ k.mT * q.shape[-1] ** -0.5
        shares = _weights(scores, masks, is_causal, spares_empty_rows=not need_weights)
        output = functional.linear(
            (shares @ v).permute(2, 0, 1, 3).flatten(2), out_weight, out_bias
        )
        shares = shares.mean(1) if average_attn_weights else shares
        if not is_batched:
            output = output.squeeze(1)
            shares = shares.squeeze(0)
        return output, shares if need_weights else None

    return site.expand(attention, *map(site.varying, (query, key, value)))


def _weights(
    scores: Tensor, masks: list[Tensor], is_causal: bool, spares_empty_rows: bool
) -> Tensor:
    """The softmax under constant masks, which are added or hide where they are True.

    With `spares_empty_rows`, a query that sees no key gets weights of 0, and not NaN.
    """
    hidden = torch.zeros(scores.shape[-2:], dtype=torch.bool, device=scores.device)
    if is_causal:
        hidden = (~hidden).triu(1)
    for mask in masks:
        if mask.dtype == torch.bool:
            hidden = hidden | mask
        else:
            hidden = hidden | mask.isneginf()
            scores = scores + mask.masked_fill(mask.isneginf(), 0)
    if not (masks or is_causal):
        return scores.softmax(-1)
    empty = hidden.all(-1, keepdim=True)
    if spares_empty_rows and empty.any():
        return scores.masked_fill(hidden & ~empty, -math.inf).softmax(-1) * ~empty
    return scores.masked_fill(hidden, -math.inf).softmax(-1)
