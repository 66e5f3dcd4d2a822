"""Find workers or loader processes that draw the same random numbers."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import combinations

from isotrain.checks.audit.findings import Finding, fault, not_checked, passed
from isotrain.checks.audit.observations import PROBE_STEPS, Draws, Fetch, Observations


def random_draws(seen: Observations) -> Finding:
    users: dict[tuple[str, int], list[tuple[int, Fetch]]] = defaultdict(list)
    for rank, trace in enumerate(seen.many):
        for fetch in (fetch for epoch in trace.epochs for fetch in epoch.fetches):
            for draw in fetch.draws.items():
                users[draw].append((rank, fetch))
    pairs = [(name, *pair) for (name, _), used in users.items() for pair in combinations(used, 2)]
    for name, (rank, one), (other_rank, other) in pairs:
        if rank == other_rank and one.process != other.process:
            processes = sorted([one.process or 0, other.process or 0])
            return fault("loader-processes-share-draws", generator=name, processes=processes)
    for name, (rank, one), (other_rank, other) in pairs:
        # Identical batches are either fillers or a fault that the "training rows" check reports.
        if rank != other_rank and one.content != other.content:
            return fault("workers-share-draws", generator=name, ranks=[rank, other_rank])

    # Workers rightly share a shuffle once an epoch, so only report draws shared in most steps.
    shared = Counter(name for s in seen.steps for name in _shared([step.draws] for step in s))
    for name, steps in shared.most_common(1):
        if steps > max(1, len(seen.steps) / 2):
            if not seen.many[0].epochs:
                return not_checked("draws-may-choose-rows", generator=name)
            return fault("loop-shares-draws", generator=name, shared=steps, steps=len(seen.steps))
    in_loop = any(step.draws for steps in seen.steps for step in steps) and not shared
    return passed("own-draws" if users or in_loop else "no-draws")


def dropout_masks(seen: Observations) -> Finding:
    steps = [
        [[part.dropout for part in step.real_batches] for step in ranks] for ranks in seen.steps
    ]
    drawing = [ranks for ranks in steps if sum(map(any, ranks)) > 1]
    if shared := sum(bool(_shared(ranks)) for ranks in drawing):
        return fault("same-dropout", shared=shared, steps=len(drawing))
    if drawing:
        return passed("own-dropout", steps=len(drawing))
    if not any(sum(map(bool, ranks)) > 1 for ranks in steps[PROBE_STEPS:]):
        return not_checked("too-few-steps")
    return passed("no-dropout")


def _shared(by_rank: Iterable[list[Draws]]) -> set[str]:
    """Return the generators that two ranks used at the same position in the stream."""
    places = Counter(
        place for draws in by_rank for place in {item for each in draws for item in each.items()}
    )
    return {name for (name, _), ranks in places.items() if ranks > 1}
