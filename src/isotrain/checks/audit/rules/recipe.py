"""Find a global batch or a learning rate that changes with the worker count."""

import math
from statistics import median_high

from isotrain.checks.audit.findings import Finding, fault, not_checked, passed
from isotrain.checks.audit.observations import ENOUGH_STEPS, Observations, Trace


def global_batch(seen: Observations) -> Finding:
    one = [len(step.rows) for step in seen.one.steps]
    many = [sum(len(step.rows) for step in steps) for steps in seen.steps]
    if not max(one) or not max(many):
        return not_checked("model-unseen")
    # Last batches are short and token-based ones vary, so compare a median with a maximum.
    if median_high(many) > max(one) or median_high(one) > max(many):
        if not all(map(_rows_come_first, [seen.one, *seen.many])):
            return not_checked("rows-unseen")
        return fault("batch-changes", one=max(one), many=max(many))
    if max(one) != max(many):
        return not_checked("batch-varies", one=max(one), many=max(many))
    return passed("same-batch", rows=max(one))


def _rows_come_first(trace: Trace) -> bool:
    """Whether the input's first dimension is the batch. In sequence-first input it is not."""
    sizes = {len(batch) for epoch in trace.epochs for batch in epoch.indices}
    counts = [len(part.rows) for part in trace.steps[0].real_batches]
    return not sizes or sum(counts) in sizes or set(counts) <= sizes


def learning_rate(seen: Observations) -> Finding:
    steps = list(zip(seen.one.steps, seen.steps, strict=False))[:ENOUGH_STEPS]
    if not all(step.learning_rates for alone, ranks in steps for step in (alone, *ranks)):
        return not_checked("rate-unseen")
    for number, (alone, ranks) in enumerate(steps, 1):
        for step in ranks:
            for one, many in zip(alone.learning_rates, step.learning_rates, strict=False):
                if not math.isclose(one, many, rel_tol=1e-7):
                    return fault("schedule-changes", step=number, one=one, many=many)
    if len(steps) < 2:
        return not_checked("too-few-steps")
    return passed("same-schedule", steps=len(steps))
