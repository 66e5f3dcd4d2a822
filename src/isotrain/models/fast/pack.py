"""Where each row's tokens are, once a padded batch is laid end to end without its padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """One micro-batch. Attention pads it to its own longest row, and dropout has its seed."""

    rows: int
    width: int
    tokens: int
    seed: int
    real: Tensor | None
    """(rows, width), False at padding. None if there is none."""


class Pack:
    def __init__(self, mask: Tensor, micro_batches: Sequence[tuple[int, int]]) -> None:
        """`mask` marks the real tokens, which come first. `micro_batches` has (rows, seed)s."""
        self.mask = mask.bool()
        lengths = self.mask.sum(1).numpy()
        starts = np.cumsum(lengths) - lengths
        self.rows, self.tokens = len(lengths), int(lengths.sum())
        self.first_tokens = torch.from_numpy(starts)
        self.pieces: list[Piece] = []
        sources, real, row = [], [], 0
        for rows, seed in micro_batches:
            own, own_starts = lengths[row : row + rows, None], starts[row : row + rows, None]
            columns = np.arange(own.max())
            sources.append((own_starts + np.minimum(columns, own - 1)).ravel())
            real.append((columns < own).ravel())
            piece_mask = None if real[-1].all() else torch.from_numpy(columns < own)
            self.pieces.append(Piece(rows, len(columns), int(own.sum()), seed, piece_mask))
            row += rows
        self._padded = any(piece.real is not None for piece in self.pieces)
        self._sources = torch.from_numpy(np.concatenate(sources))
        self._real_slots = torch.from_numpy(np.flatnonzero(np.concatenate(real)))

    def packed(self, padded: Tensor) -> Tensor:
        """(rows, width) as (1, tokens)."""
        return padded[self.mask][None]

    def padded(self, packed: Tensor) -> Tensor:
        """(1, tokens, ...) as (rows, width, ...), with zeros for padding."""
        padded = packed.new_zeros(*self.mask.shape, *packed.shape[2:])
        return padded.index_put((self.mask,), packed[0])

    def split(self, packed: Tensor) -> list[Tensor]:
        """(tokens, ...) as a (rows, width, ...) for each piece. Padding repeats a real token."""
        slots = packed.index_select(0, self._sources) if self._padded else packed
        parts = slots.split([piece.rows * piece.width for piece in self.pieces])
        return [
            part.unflatten(0, (p.rows, p.width)) for part, p in zip(parts, self.pieces, strict=True)
        ]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        flat = [part.flatten(0, 1) for part in parts]
        slots = torch.cat(flat) if len(flat) > 1 else flat[0]
        return slots.index_select(0, self._real_slots) if self._padded else slots
