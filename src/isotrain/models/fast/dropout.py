"""Dropout masks that depend only on a micro-batch's seed and on the module's place in the model.

A micro-batch gets the same masks whether it runs alone, with others, or again for gradient
checkpointing. On a CPU, they are also much faster to draw than with torch's `bernoulli_`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


def dropout_factors(
    rate: float, place: Sequence[int], seeds: Sequence[int], sizes: Sequence[int], like: Tensor
) -> Tensor:
    """Return a scaled mask shaped like `like`. `seeds[i]` draws the next `sizes[i]` elements."""
    dropped_levels = round(rate * _LEVELS)
    keep, start = np.empty(like.numel(), np.bool_), 0
    for seed, size in zip(seeds, sizes, strict=True):
        bits = np.random.SFC64([*place, seed]).random_raw(math.ceil(size / 4))
        np.greater_equal(
            bits.view(np.uint16)[:size], dropped_levels, out=keep[start : start + size]
        )
        start += size
    scale = _LEVELS / max(_LEVELS - dropped_levels, 1)
    return torch.from_numpy(keep.view(np.uint8)).view(like.shape).float().mul_(scale)
