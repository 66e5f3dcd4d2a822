"""Attention over packed rows. A token attends only to tokens of its own row."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from isotrain.models.fast.dropout import dropout_factors
from isotrain.models.fast.pack import Pack, Segment


def packed_attention(
    pack: Pack,
    states: Sequence[Tensor],
    *,
    causal: bool,
    scaling: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
    place: Sequence[int],
) -> Tensor:
    """Take query, key and value as (1, heads, tokens, size). Return (1, tokens, heads, size)."""
    parts = [pack.split(state.squeeze(0).transpose(0, 1)) for state in states]
    outputs = []
    for segment, *own in zip(pack.segments, *parts, strict=True):
        query, key, value = (state.transpose(1, 2) for state in own)
        narrow = window if window is not None and window < segment.width else None
        if dropout or softcap is not None:
            groups = query.shape[1] // key.shape[1]
            if groups > 1:
                key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
            scores = (query * scaling) @ key.transpose(2, 3)
            if softcap is not None:
                scores = (scores / softcap).tanh() * softcap
            if (visible := _visible(segment, causal, narrow)) is not None:
                scores = scores.add_(torch.where(visible, 0.0, -torch.inf))
            weights = scores.softmax(-1, dtype=torch.float32)
            if dropout:
                size = weights.numel()
                weights = weights * dropout_factors(dropout, place, [segment.seed], [size], weights)
            output = weights.to(value.dtype) @ value
        else:
            only_causal = causal and narrow is None
            visible = None if only_causal else _visible(segment, causal, narrow)
            output = scaled_dot_product_attention(
                query, key, value, visible, is_causal=only_causal, scale=scaling, enable_gqa=True
            )
        outputs.append(output.transpose(1, 2))
    return pack.join(outputs)[None]


def _visible(segment: Segment, causal: bool, window: int | None) -> Tensor | None:
    """Return the mask of the keys that each query may attend to, or None if it sees them all."""
    real = None if segment.real is None else segment.real[:, None, None, :]
    if not causal and window is None:
        return real
    positions = torch.arange(segment.width)
    behind = positions[:, None] - positions
    near = behind.abs() < (window or segment.width)
    if causal:  # Padding comes last, so a causal mask already hides it.
        return near & (behind >= 0)
    # Let a padding token attend to itself. A softmax over no keys would make the gradient NaN.
    return near if real is None else near & (real | (behind == 0))
