"""The audit's checks. Each is a pure function from the observations to a finding."""

from collections.abc import Callable

from isotrain.checks.audit.findings import Finding
from isotrain.checks.audit.observations import Observations
from isotrain.checks.audit.rules import evaluation, gradient, randomness, recipe, replicas, rows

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
