"""Find evaluation rows that count twice, or not at all."""

from collections import Counter

from isotrain.checks.audit.findings import Finding, fault, not_checked, passed
from isotrain.checks.audit.observations import Evaluation, Observations, Trace


def evaluation_rows(seen: Observations) -> Finding:
    firsts = [first for first in map(_first_evaluation, seen.many) if first]
    alone = _first_evaluation(seen.one)
    if not firsts or not alone or not alone.size:
        return not_checked("no-evaluation")
    step = min(share.after_step for share in firsts)
    shares = [share for share in firsts if share.after_step == step]
    rows, total = alone.size, sum(share.size for share in shares)

    if alone.epoch and alone.epoch.unbatched_rows > 0:
        offered = rows + alone.epoch.unbatched_rows
        return fault("evaluation-drops-last-batch", rows=offered, evaluated=rows)
    if all(share.size == rows for share in shares):
        return passed("whole-evaluation", rows=rows)
    if total < rows:
        return fault("evaluation-drops", rows=rows, evaluated=total)
    collectives = set().union(*(share.collectives for share in shares))
    if not collectives:
        return fault("evaluation-not-combined", rows=rows, evaluated=shares[0].size)
    if total > rows:
        return _surplus(rows, total, shares, collectives)

    together = Counter(row for share in shares for row in share.rows)
    complete = all(len(each.rows) == each.size for each in (alone, *shares))
    # Test for a subset, because randomly augmented rows would match none of the single worker's.
    if complete and set(together) < set(alone.rows):
        missing = (Counter(alone.rows) - together).total()
        return fault("evaluation-drops", rows=rows, evaluated=rows - missing)
    if collectives == {"barrier"}:
        return not_checked("combined-unseen")
    return passed("each-row-once", rows=rows)


def _first_evaluation(trace: Trace) -> Evaluation | None:
    """The first evaluation that had a data loader, or else the first of any kind."""
    return min(trace.evaluations, key=lambda each: each.epoch is None, default=None)


def _surplus(rows: int, total: int, shares: list[Evaluation], collectives: set[str]) -> Finding:
    """Judge the rows that a sampler repeated as padding. They are harmless if removed later."""
    extra = total - rows
    if any(extra in cuts for share in shares for cuts in share.cuts.values()):
        return passed("padding-cut", rows=rows, extra=extra)
    counted = all(len(share.rows) in share.summed for share in shares)
    out_of_sight = "objects" in collectives or collectives == {"barrier"}
    weighted = "gather" not in collectives and _may_be_fillers(shares, extra)
    if not counted and (out_of_sight or weighted):
        return not_checked("padding-unseen", rows=rows, extra=extra)
    return fault("evaluation-repeats", rows=rows, evaluated=total)


def _may_be_fillers(shares: list[Evaluation], extra: int) -> bool:
    """Whether the repeated rows make up whole last batches, which a script can weight by zero."""
    uses = Counter(row for share in shares for row in share.rows)
    last = [share.batches[-1] for share in shares]
    return sum(len(batch) for batch in last if all(uses[row] > 1 for row in batch)) >= extra
