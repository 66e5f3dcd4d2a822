"""Find a gradient that differs from one worker's, for the same weights and rows.

Both gradients should be weighted sums of the same micro-batches' gradients. A least-squares fit
of each shows how much more a micro-batch counts on several workers than on one.
"""

import math

import numpy as np

from isotrain.checks.audit.findings import Finding, fault, not_checked, passed
from isotrain.checks.audit.observations import PROBE_STEPS, Observations, Step, Vector

_TOLERANCE, _LOW_PRECISION_TOLERANCE = 2e-3, 5e-2


def gradient(seen: Observations) -> Finding:
    if seen.sharded:
        return not_checked("sharded")
    tolerance = _LOW_PRECISION_TOLERANCE if seen.one.low_precision else _TOLERANCE
    probes = zip((seen.replay or seen.one).steps, seen.one.steps, seen.steps, strict=False)
    findings = [
        _compare(alone, steps, len(as_written.rows), tolerance)
        for alone, as_written, steps in list(probes)[:PROBE_STEPS]
    ]
    # In a step with even token counts, a mean of means looks right or merely off by a factor.
    order = ["gradient-weighting", "gradient-factor"]
    if faults := [found for found in findings if found.verdict == "fault"]:
        return min(faults, key=lambda found: order.index(found.reason))
    doubts = [found for found in findings if found.verdict != "passed"]
    passes = [found for found in findings if found.verdict == "passed"]
    if passes and all(found.reason == "rows-differ" for found in doubts):
        return passed("same-gradient", steps=len(passes), tolerance=tolerance)
    return doubts[0] if doubts else not_checked("gradient-unseen")


def _compare(alone: Step, steps: tuple[Step, ...], usual_rows: int, tolerance: float) -> Finding:
    one, many = alone.gradient, steps[0].gradient
    if one is None or many is None or one.shape != many.shape:
        return not_checked("gradient-unseen")
    if not all(np.isfinite(each).all() and each.any() for each in (one, many)):
        return not_checked("gradient-degenerate")
    if any(step.weights and step.weights != alone.weights for step in steps):
        return not_checked("weights-differ")
    if any(s.gradient is not None and _distance(s.gradient, many) > tolerance for s in steps):
        return not_checked("gradient-not-shared")
    rows = sorted(row for step in steps for row in step.rows)
    if len(rows) != len(alone.rows):
        return not_checked("rows-differ")
    if _distance(many, one) <= tolerance:
        return passed("same-gradient")

    factor = float(many @ one / (one @ one))
    if _distance(factor * one, many) <= tolerance:
        # A summed loss divided by a constant batch size rightly grows with a larger replayed batch.
        if math.isclose(factor, usual_rows / len(rows), rel_tol=tolerance):
            return not_checked("batch-not-fixed", factor=factor)
        return fault("gradient-factor", factor=factor, rows=len(rows))
    if weights := _relative_weights(steps, one, many, tolerance):
        return fault(
            "gradient-weighting", difference=_distance(many, one), rows=len(rows), **weights
        )
    if rows != sorted(alone.rows):
        return not_checked("rows-differ")
    if any(part.dropout for part in alone.micro_batches):
        return not_checked("random-forward")
    return not_checked("gradient-unexplained", difference=_distance(many, one))


def _relative_weights(
    steps: tuple[Step, ...], one: Vector, many: Vector, tolerance: float
) -> dict[str, float] | None:
    own = [
        (rank, part.gradient)
        for rank, step in enumerate(steps)
        for part in step.real_batches
        if part.gradient is not None
    ]
    if len(own) < 2 or len(one) <= len(own):
        return None
    basis = np.stack([vector for _, vector in own], axis=1)
    if not np.isfinite(basis).all():
        return None
    on_one, on_many = (np.linalg.lstsq(basis, target)[0] for target in (one, many))
    misfit = max(_distance(basis @ on_one, one), _distance(basis @ on_many, many))
    if misfit > tolerance or not (on_one > tolerance * on_one.max()).all():
        return None
    ratios = on_many / on_one
    return {
        "heavy_rank": own[ratios.argmax()][0],
        "heavy": float(ratios.max()),
        "light_rank": own[ratios.argmin()][0],
        "light": float(ratios.min()),
    }


def _distance(vector: Vector, reference: Vector) -> float:
    return float(np.linalg.norm(vector - reference) / np.linalg.norm(reference))
