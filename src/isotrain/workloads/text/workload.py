"""What the training job needs to know about a model and its data, and a task's version of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from isotrain.config.recipe import ModelChoice
from isotrain.data.cache import TokenCache
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.feed import Examples, Feed
from isotrain.engine.plan import Budget
from isotrain.events import Listener, Notice
from isotrain.models.building import Architecture, Loaded, enable_gradient_checkpointing, freeze
from isotrain.models.fast import speed_up
from isotrain.strategies.base import Batch
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workers.launchers.base import SharedFolder
from isotrain.workloads.text.tasks.base import Task


class Workload(Protocol):
    """Sent to every worker, which opens the data and builds the model for itself."""

    def train_examples(self) -> Examples: ...

    def eval_examples(self) -> Examples | None: ...

    def build(self, emit: Listener) -> nn.Module:
        """Called with the global generators seeded."""

    def feed(self, examples: Any, recipe: dict[str, Any], device: torch.device) -> Feed:
        """The batches of what `train_examples` or `eval_examples` gave."""

    def update_rule(self, recipe: dict[str, Any]) -> UpdateRule: ...

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Any]: ...

    def measure(self, evaluation: Evaluation) -> dict[str, float]: ...

    def higher_is_better(self, metric: str) -> bool: ...


@dataclass(frozen=True)
class TextWorkload:
    task: Task
    choice: ModelChoice
    weights: SharedFolder | None
    train_cache: SharedFolder
    eval_cache: SharedFolder | None
    gradient_checkpointing: bool
    device_type: str

    def train_examples(self) -> Examples:
        return TokenCache(self.train_cache.local_path())

    def eval_examples(self) -> Examples | None:
        return TokenCache(self.eval_cache.local_path()) if self.eval_cache else None

    def build(self, emit: Listener) -> nn.Module:
        loaded = load(self.task.architecture, self.weights.local_path() if self.weights else None)
        inside = f"{loaded.model.base_model_prefix}."
        if missing := [n for n in loaded.new_weights if n.startswith(inside) and "pooler" not in n]:
            emit(Notice(f"{len(missing)} weights, such as {missing[0]}, were not in the model's "
                        "files and start from new values."))  # fmt: skip
        if self.gradient_checkpointing:
            enable_gradient_checkpointing(loaded.model)
        biases = [n for n, p in loaded.model.named_parameters() if _is_output_bias(n, p)]
        model = adapt(loaded, self.choice)
        if biases and (self.weights is None or biases[0] in loaded.new_weights):
            self._start_at_mean_target(model)
        speed_up(model, self.device_type)
        return model

    def _start_at_mean_target(self, model: nn.Module) -> None:
        """From zero, a model spends its first steps on the mean, and may never recover."""
        mean = self.task.mean_target(TokenCache(self.train_cache.local_path()))
        for name, parameter in model.named_parameters():
            if mean is not None and parameter.requires_grad and _is_output_bias(name, parameter):
                parameter.data = torch.full_like(parameter, mean, dtype=torch.float32)

    def feed(self, examples: Any, recipe: dict[str, Any], device: torch.device) -> Feed:
        budget = Budget(recipe["micro_batch_tokens"], recipe["min_micro_batches"])
        return Feed(examples, self.task.collate, budget, device)

    def update_rule(self, recipe: dict[str, Any]) -> UpdateRule:
        return UpdateRule(recipe["optimizer"], recipe["weight_decay"], recipe["max_grad_norm"])

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.task.loss(model, batch)

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        return measure(self.task, evaluation)

    def higher_is_better(self, metric: str) -> bool:
        return self.task.higher_is_better[metric]


def _is_output_bias(name: str, parameter: Tensor) -> bool:
    return name.endswith(".bias") and parameter.shape == (1,)


def load(architecture: Architecture, weights: Path | None) -> Loaded:
    return Loaded(architecture.fresh()) if weights is None else architecture.pretrained(weights)


def adapt(loaded: Loaded, choice: ModelChoice) -> nn.Module:
    """Add adapters and freeze weights, as the recipe says."""
    model: nn.Module = loaded.model
    if choice.lora_rank:
        from isotrain.models.lora import add_adapters

        model = add_adapters(loaded, choice)
    if choice.freeze:
        freeze(model, choice.freeze)
    return model


def measure(task: Task, evaluation: Evaluation) -> dict[str, float]:
    metrics = task.measure(evaluation.loss, evaluation.weight, evaluation.observations)
    return {"loss": evaluation.loss} | metrics
