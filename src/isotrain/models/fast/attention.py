"""Attention over packed rows, which stays inside each row."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from isotrain.models.fast.dropout import dropout_factors
from isotrain.models.fast.pack import Pack, Piece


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
    """From queries, keys and values of (1, heads, tokens, size) to (1, tokens, heads, size)."""
    parts = [pack.split(state.squeeze(0).transpose(0, 1)) for state in states]
    outputs = []
    for piece, *own in zip(pack.pieces, *parts, strict=True):
        query, key, value = (state.transpose(1, 2) for state in own)
        narrow = window if window is not None and window < piece.width else None
        if dropout or softcap is not None:
            groups = query.shape[1] // key.shape[1]
            if groups > 1:
                key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
            scores = (query * scaling) @ key.transpose(2, 3)
            if softcap is not None:
                scores = (scores / softcap).tanh() * softcap
            if (visible := _visible(piece, causal, narrow)) is not None:
                scores = scores.add_(torch.where(visible, 0.0, -torch.inf))
            weights = scores.softmax(-1, dtype=torch.float32)
            if dropout:
                size = weights.numel()
                weights = weights * dropout_factors(dropout, place, [piece.seed], [size], weights)
            output = weights.to(value.dtype) @ value
        else:
            only_causal = causal and narrow is None
            visible = None if only_causal else _visible(piece, causal, narrow)
            output = scaled_dot_product_attention(
                query, key, value, visible, is_causal=only_causal, scale=scaling, enable_gqa=True
            )
        outputs.append(output.transpose(1, 2))
    return pack.join(outputs)[None]


def _visible(piece: Piece, causal: bool, window: int | None) -> Tensor | None:
    """Which keys each query sees, or None for all. Padding is last, so looking back avoids it."""
    real = None if piece.real is None else piece.real[:, None, None, :]
    if not causal and window is None:
        return real
    positions = torch.arange(piece.width)
    behind = positions[:, None] - positions
    near = behind.abs() < (window or piece.width)
    if causal:
        return near & (behind >= 0)
    # A padding token sees itself, as a softmax over nothing would put NaN into the gradient.
    return near if real is None else near & (real | (behind == 0))
