"""Which rows make up each step.

Stored runs depend on this order, so it must never change. A different order needs a new setting
in the recipe, which a resume then refuses to change.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from isotrain.engine.seeds import derive, scrambled

Indices = NDArray[np.int64]

_ROUNDS = 8
_WINDOW_SPANS = 256
_SLOT_BITS = 9  # The last window has up to 512 spans.


@dataclass(frozen=True)
class Draw:
    """Some rows, by their position in the dataset, and the epoch in which each was drawn."""

    rows: Indices
    epochs: Indices
    lanes: NDArray[np.float64] | None = None
    """For a whole step, from `Shuffle.lanes`. The plan keeps rows of nearby lanes on one worker."""

    def take(self, positions: Indices) -> "Draw":
        return Draw(self.rows[positions], self.epochs[positions])


class Stream(Protocol):
    """Gives each step's rows. It has no state, so a checkpoint stores only the step number."""

    @property
    def steps_per_epoch(self) -> int: ...

    def draw(self, step: int) -> Draw:
        """Steps count from 1."""


@dataclass(frozen=True)
class Shuffle:
    """For each epoch, a seeded permutation of `rows` rows, which is looked up and never built."""

    rows: int
    seed: int
    span_rows: int | None = None
    """For rows that are fetched in pieces, about how many a piece has.

    The spans of so many rows are then shuffled, and taken in windows of 256. Consecutive positions
    go round a window's spans until these are used up, so only one window is needed at a time.
    The last window also takes the spans that are left over, and the short one.
    """

    def at(self, positions: Indices, epoch: int) -> Indices:
        """The rows at these positions of an epoch. Both count from 0."""
        key = derive(self.seed, "order", epoch)
        if (size := self._span_size()) is None:
            return permute(positions, self.rows, key)
        whole, rest = divmod(self.rows, size)
        first, slots, turns = self._seats(positions, size)
        rows, short = np.empty(len(positions), np.int64), first + slots == whole
        spans = permute((first + slots)[~short], whole, derive(key, "spans"))
        # Each span shifts the order of turns, or a step would have the same rows of all its spans.
        shifts = (scrambled(derive(key, "shifts"), spans) % np.uint64(size)).astype(np.int64)
        inside = permute(turns[~short], size, derive(key, "turns")) + shifts
        rows[~short] = spans * size + inside % size
        if short.any():
            rows[short] = whole * size + permute(turns[short], rest, derive(key, "short"))
        return rows

    def lanes(self, positions: Indices) -> NDArray[np.float64] | None:
        """A number in [0, 1) that is the same for all rows of a span, or None without spans.

        Any run of positions is spread evenly over that range. So a worker that always takes, say,
        the lowest quarter of a step's lanes needs about a quarter of the spans.
        """
        if (size := self._span_size()) is None:
            return None
        bits = np.arange(_SLOT_BITS)
        slots = self._seats(positions, size)[1]
        reversed_bits: NDArray[np.float64] = (slots[:, None] >> bits & 1) @ 0.5 ** (bits + 1)
        return reversed_bits

    def _span_size(self) -> int | None:
        return self.span_rows if self.span_rows and self.span_rows < self.rows else None

    def _seats(self, positions: Indices, size: int) -> tuple[Indices, Indices, Indices]:
        """The number of spans before each position's window, its slot there, and its turn."""
        whole, rest = divmod(self.rows, size)
        last = max(0, whole // _WINDOW_SPANS - 1) * _WINDOW_SPANS
        first = np.minimum(positions // (size * _WINDOW_SPANS) * _WINDOW_SPANS, last)
        inside = positions - first * size
        width = np.where(first == last, whole - last, _WINDOW_SPANS)
        # The short span has one more slot, in the last window's first turns.
        wide_turns = np.where(first == last, rest, 0)
        wide = inside < wide_turns * (width + 1)
        turns, slots = np.divmod(np.where(wide, inside, inside - wide_turns), width + wide)
        return first, slots, turns


@dataclass(frozen=True)
class RowOrder:
    """The stream of one dataset: each epoch is a seeded permutation of its rows, cut into steps."""

    rows: int
    global_batch_size: int
    seed: int
    shuffle: bool = True
    span_rows: int | None = None
    """See `Shuffle`."""

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.global_batch_size)

    def epoch(self, step: int) -> int:
        """Counted from 0."""
        return (step - 1) // self.steps_per_epoch

    def rows_of(self, step: int) -> Indices:
        return self.draw(step).rows

    def draw(self, step: int) -> Draw:
        start = (step - 1) % self.steps_per_epoch * self.global_batch_size
        positions = np.arange(start, min(start + self.global_batch_size, self.rows))
        epochs = np.full_like(positions, self.epoch(step))
        if not self.shuffle:
            return Draw(positions, epochs)
        order = Shuffle(self.rows, self.seed, self.span_rows)
        return Draw(order.at(positions, self.epoch(step)), epochs, order.lanes(positions))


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
