"""Attention over packed rows. A token attends only to tokens of its own row."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from isotrain.models.attention import attention_weights, weighted_values, with_heads_of
from isotrain.models.dropout import active_masks, dropped
from isotrain.models.fast.pack import Group, Pack


def packed_attention(
    pack: Pack,
    states: Sequence[Tensor],
    *,
    causal: bool,
    scaling: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
    first_only: bool = False,
) -> Tensor:
    """Take query, key and value as (1, heads, tokens, size). Return (1, tokens, heads, size).

    With `first_only`, for an encoder with no window, all but each row's first token get zeros.
    """
    by_token = [state.squeeze(0).transpose(0, 1) for state in states]
    if first_only:
        firsts = by_token[0].index_select(0, pack.first_tokens)[:, None]
        queries = [firsts[group.rows] for group in pack.groups]
    else:
        queries = pack.split(by_token[0])
    parts = [queries, *map(pack.split, by_token[1:])]
    masks = active_masks() if dropout else None
    assert masks or not dropout, "a packed model trains only under RowMasks.applied"
    site = masks.next_site(states[0].shape[1]) if masks else None
    keys = pack.grouped(masks.keys(pack.width)) if masks else []
    outputs = []
    for number, (group, *own) in enumerate(zip(pack.groups, *parts, strict=True)):
        query, key, value = (state.transpose(1, 2) for state in own)
        narrow = window if window is not None and window < group.width else None
        if dropout or softcap is not None:
            visible = _visible(group, causal, narrow, pack.device)
            weights = attention_weights(query, key, visible, scaling, softcap)
            if site is not None:
                weights = dropped(weights, dropout, keys[number][:, : query.shape[2]], site)
            output = weighted_values(weights, value)
        else:
            only_causal = causal and narrow is None
            visible = None if only_causal else _visible(group, causal, narrow, pack.device)
            # On a GPU, only the flash kernel shares keys among heads, and it takes no mask and no
            # fp32. torch would fall back to a kernel that keeps every score.
            if not value.is_cpu and (visible is not None or value.dtype == torch.float32):
                key, value = with_heads_of(query, key), with_heads_of(query, value)
            output = scaled_dot_product_attention(
                query, key, value, visible, is_causal=only_causal, scale=scaling, enable_gqa=True
            )
        outputs.append(output.transpose(1, 2))
    if first_only:
        firsts = torch.cat(outputs)[:, 0]
        return firsts.new_zeros(by_token[0].shape).index_copy(0, pack.first_tokens, firsts)[None]
    return pack.join(outputs)[None]


def _visible(group: Group, causal: bool, window: int | None, device: torch.device) -> Tensor | None:
    """Return the mask of the keys that each query may attend to, or None if it sees them all."""
    real = None if group.real is None else group.real[:, None, None, :]
    if not causal and window is None:
        return real
    positions = torch.arange(group.width, device=device)
    behind = positions[:, None] - positions
    near = behind.abs() < (window or group.width)
    if causal:  # Padding comes last, so a causal mask already hides it.
        return near & (behind >= 0)
    # Let a padding token attend to itself. A softmax over no keys would make the gradient NaN.
    return near if real is None else near & (real | (behind == 0))
