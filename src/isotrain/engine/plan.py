"""Share a step's rows among the workers, and cut each worker's share into forward passes.

For a model that treats each row by itself, any cut gives the same gradient, so the cut follows
the workers and their memory. Other models get a fixed cut, which ignores the number of workers.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from isotrain.engine.order import Draw, Indices

# The assumed fixed cost of one more forward pass, as a fraction of a full micro-batch's cost.
_PASS_OVERHEAD = 1 / 16
MIN_MICRO_BATCHES = 4
# In a smaller step, exchanging the gradients of four micro-batches would take much of the time.
_SMALL_STEP_TOKENS, _MICRO_BATCHES_IN_A_SMALL_STEP = 1024, 2


@dataclass(frozen=True)
class MicroBatch:
    index: int
    """Its position in the step. Under a fixed cut, it is part of the seed for random draws."""
    rows: Indices
    padded_tokens: int


@dataclass(frozen=True)
class Budget:
    tokens: int
    """The most tokens in a micro-batch, padding included. A longer row gets its own micro-batch."""
    min_micro_batches: int | None = 1
    """None stands for the default, which under --exact depends on the step's size."""


@dataclass(frozen=True)
class Sharing:
    """What the model and the strategy allow."""

    free_cut: bool = False
    """The result doesn't depend on which rows share a pass."""
    packed: bool = False
    """The model skips padding, so under a free cut a pass costs only its real tokens."""
    lockstep: bool = False
    """Every worker must run the same number of passes."""
    exact: bool = False
    """The workers take the micro-batches in turn, which is the order of their sum."""
    coupled: bool = False
    """The loss needs a summary of every row before any backward pass."""


@dataclass(frozen=True)
class PlannedPass:
    """One forward pass on one worker, before its rows are read."""

    draw: Draw
    places: Indices
    """Each row's position in the step."""
    index: int | None
    """Unique in the step. None marks a filler: a dummy pass with a zeroed loss."""
    last: bool
    summarizing: bool = False
    """It runs without gradients, only for its rows' summaries."""


def plan_step(
    draw: Draw, lengths: Indices, budget: Budget, workers: int, sharing: Sharing
) -> list[list[PlannedPass]]:
    """Plan each worker's passes. In lockstep, a worker with too few gets filler passes."""
    if sharing.free_cut and sharing.packed:
        shares = _share_rows(lengths, budget.tokens, workers, lockstep=sharing.lockstep)
        filler = np.array([lengths.argmin()])
        groups = [places for share in shares for _, places in share]
    else:
        budget = replace(budget, min_micro_batches=workers) if sharing.free_cut else budget
        pieces = cut_step(lengths, budget, sharing)
        if sharing.exact:
            dealt = [list(range(worker, len(pieces), workers)) for worker in range(workers)]
        else:
            dealt = deal([len(p) * max(1, int(lengths[p].max())) for p in pieces], workers)
        shares = [[(n, pieces[n]) for n in own] for own in dealt]
        filler = pieces[-1]
        # A fixed cut must ignore the workers. With the bits of its indices reversed, the pieces
        # that one of 2, 4 or 8 workers takes in turn are neighbours all the same.
        fixed = sorted(range(len(pieces)), key=lambda n: f"{n:b}"[::-1])
        groups = [pieces[n] for n in (chain(*dealt) if sharing.free_cut else fixed)]
    if draw.lanes is not None:
        swapped = _by_lane(np.concatenate(groups), lengths, draw.lanes)
        shares = [[(n, swapped[places]) for n, places in share] for share in shares]
    most = max(map(len, shares)) if sharing.lockstep else 0

    def plan_share(share: list[tuple[int, Indices]]) -> list[PlannedPass]:
        pieces = [*share, *[(None, filler)] * (most - len(share))]
        return [
            PlannedPass(draw.take(places), places, index, last=n == len(pieces) - 1)
            for n, (index, places) in enumerate(pieces)
        ]

    return [plan_share(share) for share in shares]


def _by_lane(places: Indices, lengths: Indices, lanes: NDArray[np.float64]) -> Indices:
    """Swap rows of equal length, which changes no cost, so that the lanes rise along `places`."""
    swapped = np.empty_like(places)
    swapped[places[np.argsort(lengths[places], kind="stable")]] = np.lexsort((lanes, lengths))
    return swapped


def with_summarizing(passes: list[PlannedPass], sharing: Sharing) -> list[PlannedPass]:
    """Put the passes that a coupled loss needs first before a worker's `passes`."""
    if not sharing.coupled:
        return passes
    # The first pass with gradients can wait for the exchange, so it needs no second run. But a
    # kernel may round differently without gradients, so an exact run treats all passes alike.
    repeated = passes if sharing.exact else passes[1:]
    return [*(replace(each, last=False, summarizing=True) for each in repeated), *passes]


def cut_step(lengths: Indices, budget: Budget, sharing: Sharing) -> list[Indices]:
    """The places of each micro-batch's rows, in a cut that ignores the workers."""
    if not (sharing.exact and sharing.packed):
        return [each.rows for each in make_micro_batches(np.arange(len(lengths)), lengths, budget)]
    # Workers wait for each other after every micro-batch, so these get equal shares of the tokens.
    costs = np.maximum(lengths, 1).tolist()
    small = sum(costs) < _SMALL_STEP_TOKENS
    default = _MICRO_BATCHES_IN_A_SMALL_STEP if small else MIN_MICRO_BATCHES
    unit = budget.min_micro_batches or default

    def fits(count: int) -> bool:
        shares = deal(costs, count)
        return all(len(own) == 1 or lengths[own].sum() <= budget.tokens for own in shares)

    counts = [*range(unit, len(costs), unit), len(costs)]
    count = counts[bisect_left(counts, True, hi=len(counts) - 1, key=fits)]
    return [np.array(own, np.int64) for own in deal(costs, count)]


def pass_tokens(lengths: Indices, *, packed: bool) -> int:
    """The tokens that a model computes for rows of these lengths."""
    return int(lengths.sum() if packed else len(lengths) * lengths.max())


def split_pass(
    planned: PlannedPass, lengths: Indices, most_tokens: int, *, packed: bool
) -> list[PlannedPass]:
    """Halve a pass until each part has `most_tokens` or one row. `lengths` are the step's."""
    rows = len(planned.places)
    if rows == 1 or pass_tokens(lengths[planned.places], packed=packed) <= most_tokens:
        return [planned]
    parts = []
    for half in np.array_split(np.arange(rows), 2):
        # The step's indices are all less than its number of rows.
        index = None if planned.index is None else planned.index + len(lengths) * int(half[0])
        last = planned.last and bool(half[0])
        part = PlannedPass(planned.draw.take(half), planned.places[half], index, last)
        parts += split_pass(part, lengths, most_tokens, packed=packed)
    return parts


def _share_rows(
    lengths: Indices, most_tokens: int, workers: int, *, lockstep: bool
) -> list[list[tuple[int, Indices]]]:
    """Give each worker an equal share of the tokens, in the fewest passes that hold it."""
    shares = [np.array(own, np.int64) for own in deal(lengths.tolist(), workers)]
    counts = [len(_fill_packed(lengths[own], most_tokens)) - 1 for own in shares]
    passes = []
    for own, count in zip(shares, counts, strict=True):
        edges = _even_edges(lengths[own], max(counts) if lockstep else count, most_tokens)
        passes.append([(int(own[start]), own[start:stop]) for start, stop in pairwise(edges)])
    return passes


def _fill_packed(lengths: Indices, cap: int) -> list[int]:
    """The boundaries of the fewest pieces that each have at most `cap` tokens, or one row."""
    before, edges = np.concatenate([[0], np.cumsum(lengths)]), [0]
    while edges[-1] < len(lengths):
        stop = int(np.searchsorted(before, before[edges[-1]] + cap, side="right")) - 1
        edges.append(max(stop, edges[-1] + 1))
    return edges


def _even_edges(lengths: Indices, count: int, cap: int) -> list[int]:
    """The boundaries of at most `count` pieces, chosen to minimise the largest."""
    if count == 1 and len(lengths):
        return [0, len(lengths)]
    caps = range(min(cap, int(lengths.sum())))
    lowest = bisect_left(caps, True, key=lambda c: len(_fill_packed(lengths, c)) - 1 <= count)
    return _fill_packed(lengths, lowest)


def make_micro_batches(rows: Indices, lengths: Indices, budget: Budget) -> list[MicroBatch]:
    """Sort `rows` by length, longest first, and split them into micro-batches of similar cost.

    If there are enough rows, the count is a multiple of `min_micro_batches`, so that workers get
    equal shares. The count is raised while the padding saved outweighs the extra passes.
    """
    if not len(rows):
        return []
    by_length = np.argsort(-lengths, kind="stable")
    rows, sorted_lengths = rows[by_length], np.maximum(lengths[by_length], 1).tolist()

    def cost(edges: list[int]) -> float:
        padded = sum((stop - start) * sorted_lengths[start] for start, stop in pairwise(edges))
        return float(padded + (len(edges) - 1) * budget.tokens * _PASS_OVERHEAD)

    unit = budget.min_micro_batches or MIN_MICRO_BATCHES
    needed = len(_fill(sorted_lengths, budget.tokens)) - 1
    count = min(-(-needed // unit) * unit, len(rows))
    best = _balanced_edges(sorted_lengths, count, budget.tokens)
    while count < len(rows):
        count = min(count + unit, len(rows))
        finer = _balanced_edges(sorted_lengths, count, budget.tokens)
        if cost(finer) >= cost(best):
            break
        best = finer
    return [
        MicroBatch(index, rows[start:stop], (stop - start) * sorted_lengths[start])
        for index, (start, stop) in enumerate(pairwise(best))
    ]


def deal(costs: Sequence[int], workers: int) -> list[list[int]]:
    """Give each index, costliest first, to the worker with the least work so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, worker = loads[0]
        shares[worker].append(index)
        heapq.heapreplace(loads, (load + costs[index], worker))
    return shares


def _fill(lengths: list[int], cap: int) -> list[int]:
    """The boundaries of the fewest pieces that each have at most `cap` padded tokens."""
    edges = [0]
    while edges[-1] < len(lengths):
        edges.append(min(edges[-1] + max(1, cap // lengths[edges[-1]]), len(lengths)))
    return edges


def _balanced_edges(lengths: list[int], count: int, cap: int) -> list[int]:
    """The boundaries of exactly `count` pieces, chosen to minimise the costliest piece."""
    cap = min(cap, len(lengths) * lengths[0])
    lowest_cap = bisect_left(range(cap), True, key=lambda c: len(_fill(lengths, c)) - 1 <= count)
    edges = _fill(lengths, lowest_cap)
    while len(edges) - 1 < count:
        start, stop = max(
            (piece for piece in pairwise(edges) if piece[1] - piece[0] > 1),
            key=lambda piece: (piece[1] - piece[0]) * lengths[piece[0]],
        )
        edges.insert(edges.index(stop), (start + stop) // 2)
    return edges
