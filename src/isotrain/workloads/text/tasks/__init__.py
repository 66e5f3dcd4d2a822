"""A file a task: encode rows, give the loss's sum and count, measure, and decode."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isotrain.workloads.text.tasks.base import Task

# When the task is inferred, the first that recognises the data is taken.
TASKS = {
    "sft": "sft:SupervisedFineTuning",
    "token-classification": "token_classification:TokenClassification",
    "regression": "regression:Regression",
    "classification": "classification:Classification",
    "causal-lm": "causal_lm:CausalLanguageModel",
}


def task_class(name: str) -> type[Task]:
    task: type[Task] = resolve_name(f"{__name__}.{TASKS[name]}")
    return task
