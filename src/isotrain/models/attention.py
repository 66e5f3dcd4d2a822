"""Attention as separate products, for what torch's fused kernels can't do.

Queries, keys and values are (rows, heads, positions, size). Keys and values may have fewer heads.
"""

import torch
from torch import Tensor

_HIDDEN = -1e30
"""Finite, because a softmax over nothing but -inf is NaN, and so would every gradient be."""


def attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None = None,
) -> Tensor:
    """`mask` is either True where a query may see a key, or is added to the scores."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * scale) @ with_heads_of(query, key).transpose(-2, -1)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores += torch.where(mask, 0.0, _HIDDEN) if mask.dtype == torch.bool else mask
    return scores.softmax(-1, dtype=torch.float32)


def weighted_values(weights: Tensor, value: Tensor) -> Tensor:
    return weights.to(value.dtype) @ with_heads_of(weights, value)


def with_heads_of(wider: Tensor, states: Tensor) -> Tensor:
    groups = wider.shape[-3] // states.shape[-3]
    return states.repeat_interleave(groups, -3) if groups > 1 else states
