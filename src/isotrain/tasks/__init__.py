"""A file a task: encode rows, give the loss's sum and count, measure, and decode."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isotrain.tasks.base import Task

# When the task is inferred, the first that recognises the data is taken.
TASKS = {
    "sft": "isotrain.tasks.sft:SupervisedFineTuning",
    "token-classification": "isotrain.tasks.token_classification:TokenClassification",
    "regression": "isotrain.tasks.regression:Regression",
    "classification": "isotrain.tasks.classification:Classification",
    "causal-lm": "isotrain.tasks.causal_lm:CausalLanguageModel",
}


def task_class(name: str) -> type[Task]:
    task: type[Task] = resolve_name(TASKS[name])
    return task
