"""The stream of several sources: each step has a fixed share of its rows from each of them.

Stored runs depend on this order, so it must never change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from isotrain.engine.order import Draw, Indices, Shuffle

LONGEST_CYCLE = 10_000
"""Shares repeat after this many steps at most, so they are kept to 1/10,000 of a row a step."""


@dataclass(frozen=True)
class MixedSource:
    name: str
    weight: float
    shuffle: Shuffle
    drawn: int = 0
    """The rows that a branch's parent has drawn from it, over all epochs."""


@dataclass(frozen=True)
class Mixture:
    """Rows are numbered through the sources, end to end. A source that runs out starts again."""

    sources: Sequence[MixedSource]
    global_batch_size: int
    after_step: int = 0
    """The step at which a branch changed to this mixture."""

    @property
    def steps_per_epoch(self) -> int:
        """An epoch has as many rows as all sources together."""
        return -(-self._starts[-1] // self.global_batch_size)

    def drawn(self, step: int) -> Indices:
        """The rows that each source has given by the end of `step`."""
        cycles, rest = divmod(max(step - self.after_step, 0), len(self._cycle) - 1)
        before = np.array([source.drawn for source in self.sources])
        drawn: Indices = before + cycles * self._cycle[-1] + self._cycle[rest]
        return drawn

    def draw(self, step: int) -> Draw:
        step = max(step, self.after_step + 1)  # Trials before training ask for step 1.
        rows, epochs, lanes = [], [], []
        spans = zip(self.drawn(step - 1).tolist(), self.drawn(step).tolist(), strict=True)
        for source, start, (first, stop) in zip(self.sources, self._starts, spans, strict=False):
            size = source.shuffle.rows
            for epoch in range(first // size, -(-stop // size)) if first < stop else ():
                positions = np.arange(max(first - epoch * size, 0), min(stop - epoch * size, size))
                rows.append(start + source.shuffle.at(positions, epoch))
                epochs.append(np.full(len(positions), epoch))
                own = source.shuffle.lanes(positions)
                lanes.append(np.arange(len(positions)) / len(positions) if own is None else own)
        in_spans = any(source.shuffle.span_rows for source in self.sources)
        return Draw(*map(np.concatenate, [rows, epochs, lanes] if in_spans else [rows, epochs]))

    def by_source(self, rows: Indices, values: Indices) -> dict[str, int]:
        """Add up a value of each row, such as its length, by the name of its source."""
        numbers = np.searchsorted(self._starts, rows, side="right") - 1
        sums = np.bincount(numbers, values, len(self.sources)).astype(np.int64).tolist()
        return {source.name: total for source, total in zip(self.sources, sums, strict=True)}

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(source.shuffle.rows for source in self.sources)]

    @cached_property
    def _cycle(self) -> Indices:
        return apportion([source.weight for source in self.sources], self.global_batch_size)


def proportions(weights: Sequence[float]) -> list[Fraction]:
    """Weights are taken as the decimals that were typed, so that 0.7 and 0.3 are 7 and 3."""
    exact = [Fraction(repr(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def apportion(weights: Sequence[float], batch_size: int) -> Indices:
    """The rows of each source after 0, 1, 2... steps, up to where the pattern repeats.

    In each step, and in all steps so far, a source has its exact share rounded up or down.
    """
    shares = [part * batch_size for part in proportions(weights)]
    steps = min(math.lcm(*(share.denominator for share in shares)), LONGEST_CYCLE)
    ends = [round(share * steps) for share in accumulate(shares, initial=Fraction(0))]
    usual, extra = np.divmod([end - start for start, end in pairwise(ends)], steps)
    counts = usual + _spread(extra, steps)
    return np.vstack([np.zeros_like(usual), counts.cumsum(0)])


def _spread(extra: Indices, steps: int) -> Indices:
    """Choose the steps in which each source gets its `extra` rows, one at a time and evenly.

    This is proportionate-fair scheduling, by the PD² rule of Anderson and Srinivasan (2000).
    """
    chosen = np.zeros((steps, len(extra)), np.int64)
    given, seats = np.zeros_like(extra), int(extra.sum()) // steps
    rate, rest = np.maximum(extra, 1), steps - extra
    for step in range(steps if seats else 0):
        waiting = (given * steps // rate > step) | (extra == 0)
        deadline = _ceil((given + 1) * steps, rate)
        overlaps = (given + 1) * steps % rate != 0
        # A source that needs most steps and misses this one needs every step up to here.
        crowded_until = _ceil(_ceil(deadline * rest, steps) * steps, rest) * (2 * extra >= steps)
        first = np.lexsort([-crowded_until * overlaps, ~overlaps, deadline, waiting])[:seats]
        chosen[step, first] = 1
        given[first] += 1
    return chosen


def _ceil(numerators: Indices, denominators: Indices | int) -> Indices:
    return -(-numerators // denominators)
