"""Pure functions from observations to findings. A file holds one family of faults."""

from collections.abc import Callable

from isotrain.checks.audit.findings import Finding
from isotrain.checks.audit.judging import evaluation, gradient, randomness, recipe, replicas, rows
from isotrain.checks.audit.observations import Observations

CHECKS: dict[str, Callable[[Observations], Finding]] = {
    "training rows": rows.shared_rows,
    "epoch order": rows.epoch_order,
    "evaluation rows": evaluation.evaluation_rows,
    "random draws": randomness.random_draws,
    "dropout masks": randomness.dropout_masks,
    "starting weights": replicas.starting_weights,
    "replica drift": replicas.drift,
    "gradient": gradient.gradient,
    "global batch": recipe.global_batch,
    "learning rate": recipe.learning_rate,
}


def judge(seen: Observations) -> dict[str, Finding]:
    return {name: check(seen) for name, check in CHECKS.items()}
