"""Find copies of the model that start with different weights, or drift apart."""

from typing import Any

from isotrain.checks.audit.findings import Finding, fault, not_checked, passed
from isotrain.checks.audit.observations import Observations, Step


def starting_weights(seen: Observations) -> Finding:
    if seen.sharded:
        return not_checked("sharded")
    if not all(step.weights for step in seen.steps[0]):
        return not_checked("model-unseen")
    if difference := _difference(seen.steps[0]):
        return fault("start-differs", **difference)
    return passed("same-start", parameters=len(seen.steps[0][0].weights))


def drift(seen: Observations) -> Finding:
    start = starting_weights(seen)
    if start.verdict != "passed":
        return not_checked("different-start") if start.verdict == "fault" else start
    for done, steps in enumerate(seen.steps):
        if difference := _difference(steps):
            return fault("replicas-drift", steps=done, **difference)
    compared = [n for n, steps in enumerate(seen.steps) if all(step.weights for step in steps)]
    if seen.steps[compared[-1]][0].weights == seen.steps[0][0].weights:
        return not_checked("weights-never-moved")
    return passed("no-drift", steps=compared[-1])


def _difference(steps: tuple[Step, ...]) -> dict[str, Any] | None:
    ours = steps[0].weights
    for rank, theirs in enumerate(step.weights for step in steps):
        names = [name for name in ours if name in theirs and ours[name][0] != theirs[name][0]]
        if names:
            name = max(names, key=lambda name: abs(ours[name][1] - theirs[name][1]))
            return {
                "rank": rank,
                "differing": len(names),
                "parameters": len(ours),
                "name": name,
                "norms": [ours[name][1], theirs[name][1]],
            }
    return None
