"""A built-in task as a workload: a Hugging Face model, a token cache and the task's loss."""

import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import ResolvedRecipe, TextRecipe, WeightPlan
from isotrain.data.joined import joined
from isotrain.data.tokens import Tokens
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.seeds import generators_restored
from isotrain.engine.utilization import ModelFlops
from isotrain.events import Listener, Notice
from isotrain.models.building import Architecture, Loaded, enable_gradient_checkpointing, freeze
from isotrain.models.dropout import RowMasks
from isotrain.models.experts import asks_for_balance
from isotrain.models.fast import packer_of, speed_up
from isotrain.models.flops import count_flops
from isotrain.models.heads import trained_in
from isotrain.models.tokens import grow, start_rows
from isotrain.runs.checkpoints import digest
from isotrain.runs.confusions import Confusions
from isotrain.strategies.base import Strategy
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.strategies.optimizer import UpdateRule
from isotrain.system.memory import free_memory
from isotrain.system.overrides import replaced
from isotrain.workers import group
from isotrain.workers.agreement import Facts, content, recipe_facts
from isotrain.workers.base import SharedFolder
from isotrain.workloads.base import Metrics, ModelAndLoss, Split, Traits
from isotrain.workloads.text import sizing
from isotrain.workloads.text.examining import Examiner
from isotrain.workloads.text.examples import TextExamples
from isotrain.workloads.text.facts import model_facts
from isotrain.workloads.text.footprint import Settings, count_weights
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.batches import Batch
from isotrain.workloads.text.tokenized import SharedTokens, title_of

_TITLES = {
    "train_data": "the training data",
    "eval_data": "the evaluation data",
    "calibration_data": "the calibration data",
}


@dataclass(frozen=True)
class TextWorkload:
    task: Task
    recipe: TextRecipe
    plan: WeightPlan
    weights: SharedFolder | None
    data: Mapping[Split, Mapping[str, SharedTokens]]
    """Each split's sources, by name."""
    gradient_checkpointing: bool
    loader_processes: int = 0

    @property
    def needs_reference(self) -> bool:
        return self.task.needs_reference

    def examples(self, split: Split) -> TextExamples | None:
        if not (sources := self.data.get(split)):
            return None
        return TextExamples.of(self.task, [*sources.values()], split, self.recipe.seed)

    def evaluation_examples(self) -> dict[str, TextExamples]:
        return evaluation_examples(self.task, self.data["eval_data"])

    def _training_tokens(self) -> Tokens:
        return joined([source.open() for source in self.data["train_data"].values()])

    def facts(self) -> Facts:
        data = {
            title_of(_TITLES[split], name): tokens.describe()
            for split, sources in self.data.items()
            for name, tokens in sources.items()
        }
        model = model_facts(self.task, self.weights.local_path() if self.weights else None)
        plan = content(digest(self.plan.model_dump()))
        return data | model | recipe_facts(self.recipe) | {"the new and adapted weights": plan}

    def build(self, emit: Listener) -> ModelAndLoss:
        weights = self.weights.local_path() if self.weights else None
        loaded = load(self.task.architecture, weights, self.plan, self.recipe.seed)
        if self.gradient_checkpointing:
            enable_gradient_checkpointing(loaded.model)
        model = adapt(loaded, self.recipe, self.plan)
        if (bias := self.task.initial_bias(self._training_tokens())) is not None:
            self._start_new_head(model, loaded.new_weights, bias)
        if self.recipe.quantize:
            from isotrain.models.quantization import quantize_layers

            quantize_layers(model, frozen_dtype(self.recipe))
        speed_up(model)
        return ModelAndLoss(model, partial(task_loss, self.task), packer_of(model) is not None)

    def examine(
        self, strategy: Strategy, strategy_name: str, device: torch.device, emit: Listener
    ) -> Traits:
        model, run = strategy.objective.model, partial(_run_as_loss, strategy, device)
        examiner = Examiner(self.task, model, device, self.recipe.precision, run, _first_complaint)
        if failure := examiner.check_fast_path():
            emit(Notice(f"The fast path is off for this run, because {failure}."))
        rows_interact, packed = examiner.why_rows_interact(), packer_of(model) is not None
        if asks_for_balance(self.task.config) and self.task.auto_class == "AutoModelForCausalLM":
            examiner.check_balance_loss()
        tokens = self._fitting_tokens(model, strategy_name, device, packed=packed)
        return Traits(packed, rows_interact, tokens, self.task.coupling)

    def _fitting_tokens(
        self, model: nn.Module, strategy: str, device: torch.device, *, packed: bool
    ) -> int:
        recipe, hosts = self.recipe, group.gather(socket.gethostname())
        settings = Settings(
            device_type=device.type,
            precision=recipe.precision,
            optimizer=recipe.optimizer,
            strategy=strategy,
            workers=len(hosts),
            packed=packed,
            gradient_checkpointing=self.gradient_checkpointing,
        )
        sharers = hosts.count(hosts[group.rank()]) if device.type == "cpu" else 1
        reserved = sizing.reserved_bytes(count_weights(model), settings)
        free = free_memory(device) // sharers - reserved
        cache = self._training_tokens()
        sample = np.arange(0, len(cache), len(cache) // 10_000 + 1)
        longest = int(self.task.lengths(cache, sample).max())
        per_token = sizing.token_bytes(model, settings, longest)
        return sizing.fitting_tokens(free, per_token, device.type)

    def _start_new_head(self, model: nn.Module, new_weights: list[str], bias: list[float]) -> None:
        """A bias that starts at 0 wastes the first steps on the mean, and may never recover."""
        with generators_restored():
            layers = self.task.architecture.output_layers()
        new = [name for name in layers if self.weights is None or f"{name}.bias" in new_weights]
        for name, parameter in trained_in(model, new).items():
            if name.endswith(".bias"):
                parameter.data = torch.tensor(bias, dtype=torch.float32)

    def flops(self, model: nn.Module) -> ModelFlops | None:
        # The work of attention within documents depends on where each block's documents end.
        return None if self.recipe.document_attention else count_flops(model, self.task.name)

    def update_rule(self, recipe: ResolvedRecipe) -> UpdateRule:
        return UpdateRule(recipe)

    def calibrate(self, evaluation: Evaluation) -> dict[str, Any]:
        fitted, settings = self.task.calibrate(evaluation), self.task.settings
        settings.details = settings.details | fitted
        return fitted

    def metrics(self, evaluation: Evaluation) -> Metrics:
        counts = self.task.confusions(evaluation)
        return Metrics(scores(self.task, evaluation), Confusions(counts=counts) if counts else None)

    def higher_is_better(self, metric: str) -> bool:
        return metrics_of(self.task, self.data["eval_data"])[metric]


def evaluation_examples(task: Task, sources: Mapping[str, SharedTokens]) -> dict[str, TextExamples]:
    return {
        name: TextExamples.of(task, [tokens], f"eval_data{number or ''}")
        for number, (name, tokens) in enumerate(sources.items())
    }


def metrics_of(task: Task, sources: Iterable[str]) -> dict[str, bool]:
    """Like `Task.higher_is_better`, with the metrics of each named source of evaluation rows."""
    overall = task.higher_is_better
    return overall | {f"{s}_{name}": overall[name] for s in sources if s for name in overall}


def load(architecture: Architecture, weights: Path | None, plan: WeightPlan, seed: int) -> Loaded:
    if weights is None:
        return Loaded(
            architecture.from_seed(seed) if plan.seed_per_weight else architecture.fresh()
        )
    loaded = architecture.with_vocabulary(plan.stored_vocab_size).pretrained(weights)
    if plan.stored_vocab_size:
        grow(loaded.model, architecture.config.get_text_config().vocab_size)
    start_rows(loaded.model, plan.fresh_rows, seed)
    return loaded


def adapt(loaded: Loaded, choice: ModelChoice, plan: WeightPlan) -> nn.Module:
    """Add adapters and freeze weights, as the recipe says."""
    model: nn.Module = loaded.model
    if choice.lora_rank:
        from isotrain.models.lora import add_adapters

        model = add_adapters(loaded, choice, plan)
    if choice.freeze:
        freeze(model, choice.freeze)
    return model


def _first_complaint(complaint: str | None) -> str | None:
    return next(filter(None, group.gather(complaint)), None)


def _run_as_loss(
    strategy: Strategy, device: torch.device, function: Callable[[], list[Tensor]]
) -> list[Tensor]:
    """A sharded model's weights can be used only while its strategy runs the objective."""
    results: list[Tensor] = []

    def loss(*_: object) -> LossOutput:
        results.extend(function())
        return LossOutput(torch.zeros((), device=device))

    with replaced(strategy.objective, "loss", loss):
        strategy.forward(None, PassInfo(device))
    return results


def frozen_dtype(recipe: TextRecipe) -> torch.dtype:
    return torch.bfloat16 if recipe.precision == "bf16" else torch.float32


def task_loss(task: Task, model: Any, batch: Batch, info: PassInfo) -> LossOutput:
    seeds = info.row_seeds
    with nullcontext() if seeds is None else RowMasks(seeds, info.device).applied():
        output = task.loss(model, batch)
    counts = output.target_count is not None
    assert counts == task.loss_counts_targets, "set loss_counts_targets to return a target_count"
    assert counts or not output.terms, "a loss that returns terms must return a target_count too"
    return output


def scores(task: Task, evaluation: Evaluation) -> dict[str, float]:
    return {"loss": evaluation.loss} | evaluation.terms | task.measure(evaluation)
