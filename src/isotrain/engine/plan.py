"""Split a step's rows into micro-batches, and assign those to workers.

The micro-batches never depend on the number of workers. Only the assignment does.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

import numpy as np

from isotrain.engine.order import Draw, Indices

# The assumed fixed cost of one more forward pass, as a fraction of a full micro-batch's cost.
_PASS_OVERHEAD = 1 / 16


@dataclass(frozen=True)
class MicroBatch:
    index: int
    """Its position among the step's micro-batches. It is part of the dropout seed."""
    rows: Indices
    padded_tokens: int
    tokens: int


@dataclass(frozen=True)
class Budget:
    tokens: int
    """The most tokens in a micro-batch, padding included. A longer row gets its own micro-batch."""
    min_micro_batches: int = 1


@dataclass(frozen=True)
class Sharing:
    """How the model and the strategy let a worker turn its micro-batches into forward passes."""

    packed: bool = False
    """The model skips padding, so a micro-batch costs only its real tokens."""
    joins: bool = False
    """A worker may run several micro-batches in one pass, up to the token budget."""
    lockstep: bool = False
    """Every worker must run the same number of passes."""


@dataclass(frozen=True)
class PlannedPass:
    """One forward pass on one worker, before its rows are read."""

    draw: Draw
    micro_batches: Sequence[MicroBatch]
    index: int | None
    """The index of its first micro-batch. None marks a filler: a dummy pass with a zeroed loss."""
    last: bool


def plan_step(
    draw: Draw, lengths: Indices, budget: Budget, workers: int, sharing: Sharing
) -> list[list[PlannedPass]]:
    """Plan each worker's passes. In lockstep, a worker with too few gets filler passes."""
    micro_batches = make_micro_batches(np.arange(len(lengths)), lengths, budget)
    shares = [
        join(share, budget.tokens) if sharing.joins else [[each] for each in share]
        for share in assign_to_workers(micro_batches, workers, packed=sharing.packed)
    ]
    most = max(map(len, shares)) if sharing.lockstep else 0

    def plan_pass(share: list[list[MicroBatch]], position: int) -> PlannedPass:
        real = position < len(share)
        members = share[position] if real else micro_batches[-1:]
        rows = draw.take(np.concatenate([member.rows for member in members]))
        last = position == max(len(share), most) - 1
        return PlannedPass(rows, members, members[0].index if real else None, last)

    return [[plan_pass(share, n) for n in range(max(len(share), most))] for share in shares]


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

    unit = budget.min_micro_batches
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
        MicroBatch(
            index,
            rows[start:stop],
            (stop - start) * sorted_lengths[start],
            sum(sorted_lengths[start:stop]),
        )
        for index, (start, stop) in enumerate(pairwise(best))
    ]


def assign_to_workers(
    micro_batches: Sequence[MicroBatch], workers: int, *, packed: bool = False
) -> list[list[MicroBatch]]:
    """Assign each micro-batch, costliest first, to the worker with the least work so far."""
    cost = attrgetter("tokens" if packed else "padded_tokens")
    shares: list[list[MicroBatch]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for micro_batch in sorted(micro_batches, key=cost, reverse=True):
        load, worker = heapq.heappop(loads)
        shares[worker].append(micro_batch)
        heapq.heappush(loads, (load + cost(micro_batch), worker))
    return shares


def join(micro_batches: Sequence[MicroBatch], most_tokens: int) -> list[list[MicroBatch]]:
    """Group micro-batches into passes by first fit, counting tokens without padding."""
    passes: list[list[MicroBatch]] = []
    for micro_batch in micro_batches:
        for members in passes:
            if sum(member.tokens for member in members) + micro_batch.tokens <= most_tokens:
                members.append(micro_batch)
                break
        else:
            passes.append([micro_batch])
    return passes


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
