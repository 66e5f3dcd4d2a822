"""Convert between a padded batch and a packed one, whose rows are joined without padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Segment:
    """One micro-batch of a pack. Attention pads it to its longest row. `seed` is for dropout."""

    rows: int
    width: int
    tokens: int
    seed: int
    real: Tensor | None
    """A (rows, width) mask that is False at padding, or None if no row is padded."""


class Pack:
    def __init__(self, mask: Tensor, micro_batches: Sequence[tuple[int, int]]) -> None:
        """`mask` is a right-padded attention mask. Each micro-batch is a (row count, seed) pair."""
        self.mask = mask.bool()
        lengths = self.mask.sum(1).numpy()
        starts = np.cumsum(lengths) - lengths
        self.rows, self.tokens = len(lengths), int(lengths.sum())
        self.first_tokens = torch.from_numpy(starts)
        self.segments: list[Segment] = []
        sources, real, row = [], [], 0
        for rows, seed in micro_batches:
            own, own_starts = lengths[row : row + rows, None], starts[row : row + rows, None]
            columns = np.arange(own.max())
            sources.append((own_starts + np.minimum(columns, own - 1)).ravel())
            real.append((columns < own).ravel())
            segment_mask = None if real[-1].all() else torch.from_numpy(columns < own)
            self.segments.append(Segment(rows, len(columns), int(own.sum()), seed, segment_mask))
            row += rows
        self._padded = any(segment.real is not None for segment in self.segments)
        self._sources = torch.from_numpy(np.concatenate(sources))
        self._real_slots = torch.from_numpy(np.flatnonzero(np.concatenate(real)))

    def packed(self, padded: Tensor) -> Tensor:
        """Turn (rows, width) into (1, tokens)."""
        return padded[self.mask][None]

    def padded(self, packed: Tensor) -> Tensor:
        """Turn (1, tokens, ...) into (rows, width, ...), with zeros for padding."""
        padded = packed.new_zeros(*self.mask.shape, *packed.shape[2:])
        return padded.index_put((self.mask,), packed[0])

    def split(self, packed: Tensor) -> list[Tensor]:
        """Turn (tokens, ...) into (rows, width, ...) per segment. Padding repeats a real token."""
        slots = packed.index_select(0, self._sources) if self._padded else packed
        parts = slots.split([segment.rows * segment.width for segment in self.segments])
        pairs = zip(parts, self.segments, strict=True)
        return [part.unflatten(0, (segment.rows, segment.width)) for part, segment in pairs]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        flat = [part.flatten(0, 1) for part in parts]
        slots = torch.cat(flat) if len(flat) > 1 else flat[0]
        return slots.index_select(0, self._real_slots) if self._padded else slots
