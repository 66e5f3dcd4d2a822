"""Find workers that train on the same rows, and epochs that repeat an order.

Rows are identified in two ways. A sampler's indices cover a whole epoch and are unaffected by
augmentation. The model's inputs are available even without a loader. Either can show a fault.
"""

from collections import Counter
from itertools import zip_longest

from isotrain.checks.audit.findings import Finding, fault, not_checked, passed
from isotrain.checks.audit.observations import Epoch, Observations

_MIN_ROWS = 8
_MIN_REPEATS = 3
_SUSPECT_SHARE = 0.15
"""Two workers that shuffle all rows independently repeat a quarter of them."""
_NATURAL_SHARE = 0.1

_RankedRows = list[tuple[int, int]]
"""(rank, row) pairs, in the order of training."""


def shared_rows(seen: Observations) -> Finding:
    by_input = _by_input(seen)
    by_index = _by_index(seen)
    if by_input.verdict == "fault" and not (by_index and by_index.verdict == "fault"):
        return by_input
    if by_index:
        return by_index
    if by_input.verdict == "passed" and _reading_is_random(seen) and not _same_inputs(seen):
        return not_checked("rows-are-random")
    return by_input


def epoch_order(seen: Observations) -> Finding:
    epochs = seen.many[0].epochs[:2]
    if len(epochs) == 2 and _comparable(epochs) and len(epochs[0].indices) > 1:
        if epochs[0].indices == epochs[1].indices:
            return fault("same-order", batches=len(epochs[0].indices))
        return passed("new-order")

    steps = [[row for step in ranks for row in step.rows] for ranks in seen.steps]
    if len(steps) > 3 and steps[0] != steps[1]:
        for later in range(2, len(steps) - 1):
            if steps[later : later + 2] == steps[:2]:
                return fault("same-steps", step=later + 1)
    first = set(steps[0])
    came_back = first & {row for step in steps[1:] for row in step}
    second_epoch = len(epochs) == 2 and not _reading_is_random(seen)
    if len(steps) > 3 and first and (second_epoch or came_back == first):
        return passed("new-order")
    if len(epochs) == 2 and _reading_is_random(seen):
        return not_checked("rows-are-random")
    return not_checked("one-epoch", steps=len(steps))


def _by_index(seen: Observations) -> Finding | None:
    traces = [seen.one, *seen.many]
    if not all(trace.epochs for trace in traces):
        return None
    alone, *others = epochs = [trace.epochs[0] for trace in traces]
    if not _comparable(epochs):
        return None
    ranked = [
        (rank, row)
        for batches in zip_longest(*(epoch.indices for epoch in others), fillvalue=[])
        for rank, batch in enumerate(batches)
        for row in batch
    ]
    return _compare([row for batch in alone.indices for row in batch], ranked)


def _by_input(seen: Observations) -> Finding:
    alone = [row for step in seen.one.steps for row in step.rows]
    # Use only the prefix in which the single worker's rows are mostly new, to leave out epoch 2.
    met: set[int] = set()
    length = 0
    for count, row in enumerate(alone, 1):
        if row not in met and count - len(met) - 1 <= _NATURAL_SHARE * count:
            length = count
        met.add(row)
    ranked = [(rank, row) for s in seen.steps for rank, step in enumerate(s) for row in step.rows]
    return _compare(alone[:length], ranked)


def _compare(alone: list[int], ranked: _RankedRows) -> Finding:
    """Judge the rows that several workers read. Duplicates in the data are not a fault."""
    count = min(len(alone), len(ranked))
    if count < _MIN_ROWS:
        return not_checked("too-few-rows")
    first_rank: dict[int, int] = {}
    repeats = sum(first_rank.setdefault(row, rank) != rank for rank, row in ranked[:count])
    natural = count - len(set(alone[:count]))
    if repeats - natural >= max(_MIN_REPEATS, _SUSPECT_SHARE * count):
        return fault("same-rows", rows=count, repeats=repeats, natural=natural)
    return passed("own-rows", rows=count)


def _same_inputs(seen: Observations) -> bool:
    together = Counter(row for step in seen.steps[0] for row in step.rows)
    return together == Counter(seen.one.steps[0].rows)


def _comparable(epochs: list[Epoch]) -> bool:
    return all(e.indices and e.dataset and e.dataset == epochs[0].dataset for e in epochs)


def _reading_is_random(seen: Observations) -> bool:
    """Whether the loader augments rows at random, so that one row gives many different inputs."""
    return any(f.draws for trace in seen.many for epoch in trace.epochs for f in epoch.fetches)
