"""Plan a replay: a pass in which one worker repeats the first steps of the multi-worker pass."""

from itertools import islice, zip_longest
from pathlib import Path

from isotrain.checks.audit.observations import PROBE_STEPS, Observations, Replay, Trace


def plan_replay(seen: Observations, weights: Path) -> Replay | None:
    """Return None if the passes' gradients are already comparable, or a replay can't help."""
    if seen.sharded or not weights.exists():
        return None
    probes = list(zip(seen.one.steps, seen.steps[:PROBE_STEPS], strict=False))
    same_rows = all(
        sorted(alone.rows) == sorted(row for step in steps for row in step.rows)
        for alone, steps in probes
    )
    same_weights = seen.one.steps[0].weights == seen.many[0].steps[0].weights
    if same_rows:
        return None if same_weights else Replay(weights, None, [])
    if not seen.one.epochs:
        return None

    read = [_items(trace) for trace in seen.many]
    # If only rank 0 reads the data, assume that it deals the batches to the workers in turn.
    sources = list(map(iter, read)) if all(read) else [iter(read[0])] * len(read)
    batches: list[list[bytes]] = []
    for alone, steps in probes:
        items = [
            item
            for parts in zip_longest(*(step.real_batches for step in steps))
            for source, part in zip(sources, parts, strict=True)
            for item in islice(source, len(part.rows) if part else 0)
        ]
        count = len(alone.real_batches)
        if not 0 < count <= len(items) or len(items) != sum(len(step.rows) for step in steps):
            break
        ends = [len(items) * index // count for index in range(count + 1)]
        batches += [items[ends[index] : ends[index + 1]] for index in range(count)]
    return Replay(weights, seen.one.epochs[0].number, batches) if batches else None


def _items(trace: Trace) -> list[bytes]:
    items: list[bytes] = []
    for fetch in trace.epochs[0].fetches if trace.epochs else []:
        if fetch.items is None:
            break
        items += fetch.items
    return items
