"""Cut a step's rows into micro-batches, and share those between the workers.

The cut never depends on the number of workers. Only the sharing does.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

import numpy as np

from isotrain.engine.order import Draw, Indices

# One more micro-batch is taken to cost as much as this share of a full one.
_PASS_OVERHEAD = 1 / 16


@dataclass(frozen=True)
class MicroBatch:
    index: int
    """Its place in the cut, which seeds its dropout."""
    rows: Indices
    padded_tokens: int
    tokens: int


@dataclass(frozen=True)
class Budget:
    tokens: int
    """The most padded tokens in a micro-batch. A row that is longer goes alone."""
    min_micro_batches: int = 1


@dataclass(frozen=True)
class Sharing:
    """What the model and the strategy allow, or demand, when micro-batches become passes."""

    packed: bool = False
    """The model skips padding, so a micro-batch costs only its real tokens."""
    joins: bool = False
    """A worker may run as many of its micro-batches in one pass as the budget holds."""
    lockstep: bool = False
    """Every worker must run the same number of passes."""


@dataclass(frozen=True)
class PlannedPass:
    """One forward pass on one worker, before its rows are read."""

    draw: Draw
    micro_batches: Sequence[MicroBatch]
    index: int | None
    """That of its first micro-batch. None marks a filler, whose loss counts for nothing."""
    last: bool


def plan_step(
    draw: Draw, lengths: Indices, budget: Budget, workers: int, sharing: Sharing
) -> list[list[PlannedPass]]:
    """Each worker's passes. In lockstep, a worker with too few repeats the shortest as a filler."""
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
    """Sort `rows` by length, longest first, and cut them into pieces of near equal cost.

    The count is a multiple of `min_micro_batches` wherever there are rows enough, so that the
    pieces share out evenly. It grows for as long as the padding saved pays for the extra passes.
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
    """Each worker's micro-batches: the costliest first, each to whoever has least so far."""
    cost = attrgetter("tokens" if packed else "padded_tokens")
    shares: list[list[MicroBatch]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for micro_batch in sorted(micro_batches, key=cost, reverse=True):
        load, worker = heapq.heappop(loads)
        shares[worker].append(micro_batch)
        heapq.heappush(loads, (load + cost(micro_batch), worker))
    return shares


def join(micro_batches: Sequence[MicroBatch], most_tokens: int) -> list[list[MicroBatch]]:
    """Group micro-batches into passes, each in the first one that has room for its real tokens."""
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
    """The edges of the fewest pieces that each stay within `cap` padded tokens."""
    edges = [0]
    while edges[-1] < len(lengths):
        edges.append(min(edges[-1] + max(1, cap // lengths[edges[-1]]), len(lengths)))
    return edges


def _balanced_edges(lengths: list[int], count: int, cap: int) -> list[int]:
    """The edges of exactly `count` pieces, the costliest of which is as cheap as it can be."""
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
