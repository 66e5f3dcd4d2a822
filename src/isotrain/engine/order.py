"""Which rows make up each step.

Stored runs depend on this order, so it must never change. A different order needs a new setting
in the recipe, which a resume then refuses to change.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from isotrain.engine.seeds import derive

Indices = NDArray[np.int64]

_ROUNDS = 8


@dataclass(frozen=True)
class Draw:
    """Some rows, by their position in the dataset, and the epoch in which each was drawn."""

    rows: Indices
    epochs: Indices

    def take(self, positions: Indices) -> "Draw":
        return Draw(self.rows[positions], self.epochs[positions])


class Stream(Protocol):
    """Gives each step's rows. It has no state, so a checkpoint stores only the step number."""

    @property
    def steps_per_epoch(self) -> int: ...

    def draw(self, step: int) -> Draw:
        """Steps count from 1."""


@dataclass(frozen=True)
class RowOrder:
    """The stream of one dataset: each epoch is a seeded permutation of its rows, cut into steps."""

    rows: int
    global_batch_size: int
    seed: int
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.global_batch_size)

    def epoch(self, step: int) -> int:
        """Counted from 0."""
        return (step - 1) // self.steps_per_epoch

    def rows_of(self, step: int) -> Indices:
        start = (step - 1) % self.steps_per_epoch * self.global_batch_size
        positions = np.arange(start, min(start + self.global_batch_size, self.rows))
        if not self.shuffle:
            return positions
        return permute(positions, self.rows, derive(self.seed, "order", self.epoch(step)))

    def draw(self, step: int) -> Draw:
        rows = self.rows_of(step)
        return Draw(rows, np.full_like(rows, self.epoch(step)))


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Look up `positions` in a seeded permutation of `range(size)`, without building it.

    A Feistel network permutes all numbers of a fixed bit width. It is applied again to any result
    that is `size` or more (cycle walking), which gives a permutation of `range(size)`.
    """
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    round_keys = [np.uint64(derive(key, index)) for index in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        values[pending] = _feistel(values[pending], half_bits, round_keys)
        pending = values >= size
    return values.astype(np.int64)


def _feistel(
    values: NDArray[np.uint64], half_bits: int, round_keys: list[np.uint64]
) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in round_keys:
        # Add instead of XOR, because XOR rounds can produce only even permutations.
        left, right = right, (left + _mix(right + key)) & mask
    joined: NDArray[np.uint64] = (left << shift) | right
    return joined


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: every input bit affects every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
