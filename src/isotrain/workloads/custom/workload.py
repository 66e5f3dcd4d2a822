"""A user's model, data and loss as the workload of the ordinary training job."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.data.indexed import IndexedRows
from isotrain.engine.counting import Counted, add_up
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.feed import Examples, Feed
from isotrain.engine.plan import Budget
from isotrain.errors import InputError, did_you_mean
from isotrain.events import Listener
from isotrain.runs.record import RunRecord
from isotrain.strategies.base import Batch
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workers import group
from isotrain.workers.launchers.base import SharedFolder
from isotrain.workloads.custom.dataset import SeededRows
from isotrain.workloads.custom.feed import USER_BATCH, OwnFeed, Reader
from isotrain.workloads.custom.fingerprints import content_hash
from isotrain.workloads.custom.model import built, model_hash
from isotrain.workloads.custom.objective import CheckedLoss
from isotrain.workloads.custom.optimizer import Template, TemplateRule


@dataclass(frozen=True)
class Source:
    """Rows that travel with the job, or that each node gets as files."""

    rows: SeededRows
    files: SharedFolder | None = None

    def open(self) -> SeededRows:
        if self.files is None:
            return self.rows
        return replace(self.rows, dataset=IndexedRows(self.files.local_path()))


@dataclass
class CustomWorkload:
    record: RunRecord
    model: Callable[[], Any]
    model_is_reused: bool
    loss_function: Callable[..., Any]
    metrics: Callable[[dict[str, Tensor]], Mapping[str, Any]] | None
    template: Template | None
    train: Source
    held_out: Source | None
    loader_processes: int
    shards_weights: bool
    _loss: CheckedLoss = field(init=False)

    def train_examples(self) -> Examples:
        return self.train.open()

    def eval_examples(self) -> Examples | None:
        return self.held_out.open() if self.held_out else None

    def feed(self, examples: Any, recipe: dict[str, Any], device: torch.device) -> Feed:
        most = recipe["micro_batch_tokens"] or recipe["micro_batch_size"]
        budget = Budget(most, recipe["min_micro_batches"])
        reader = Reader(examples, self.loader_processes)
        return OwnFeed(examples, examples.collate, budget, device, reader, self.record.total_steps)

    def update_rule(self, recipe: dict[str, Any]) -> UpdateRule:
        if self.template is not None:
            return TemplateRule("sgd", 0.0, recipe["max_grad_norm"], template=self.template)
        return UpdateRule(recipe["optimizer"], recipe["weight_decay"], recipe["max_grad_norm"])

    def build(self, emit: Listener) -> nn.Module:
        model = built(self.model)
        if self.model_is_reused:
            model = copy.deepcopy(model)
        self._check_agreement(model)
        keeps_outputs = self.metrics is not None
        self._loss = CheckedLoss(
            self.loss_function, keeps_outputs=keeps_outputs, sharded=self.shards_weights, emit=emit
        )
        return model

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Any]:
        return self._loss(model, batch[USER_BATCH])

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        figures = {"loss": evaluation.loss} | add_up(evaluation.counted)[1]
        if self.metrics is not None:
            computed = self.metrics(_joined(evaluation.counted))
            figures |= _checked_metrics(computed, figures)
        best = self.record.recipe["best_metric"]
        if best is not None and best not in figures:
            raise InputError(
                f"best_metric can't be {best!r}: evaluation gives {', '.join(figures)}."
                f"{did_you_mean(best, figures)}"
            )
        return figures

    def higher_is_better(self, metric: str) -> bool:
        return bool(self.record.recipe["higher_is_better"])

    def _check_agreement(self, model: nn.Module) -> None:
        """No strategy copies weights between workers, and under torchrun each has its own data."""
        start = content_hash(dict(model.state_dict())) if group.world_size() > 1 else ""
        as_on_driver = model_hash(model) == self.record.fingerprints["model"]
        views = group.gather((as_on_driver, start, self.record.fingerprints))
        for rank, (as_on_driver, start, fingerprints) in enumerate(views):
            if not as_on_driver or start != views[0][1]:
                raise InputError(
                    f"The model function built a different model on worker {rank}. Create the "
                    "layers inside the function, drawing only from random, numpy.random and "
                    "torch's global generator, which isotrain seeds."
                )
            for name, fingerprint in fingerprints.items():
                if fingerprint != views[0][2][name]:
                    raise InputError(
                        f"{name} differs between workers 0 and {rank}. Under torchrun every "
                        "process runs the whole script, so seed whatever it draws or splits."
                    )


def _joined(parts: Sequence[Counted]) -> dict[str, Tensor]:
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part.outputs):
        if any(name in part.sums for part in parts):
            raise InputError(
                f"The term {name!r} is a tensor of rows in one micro-batch and a single number in "
                "another. Keep its first axis: squeeze() drops it when there is one row."
            )
        try:
            joined[name] = torch.cat([p.outputs[name] for p in parts if name in p.outputs])
        except RuntimeError as error:
            raise InputError(
                f"The term {name!r} can't be joined along its first axis for metrics: {error}. "
                "Flatten it in loss, or pad it to one shape."
            ) from None
    if not joined:
        raise InputError(
            "metrics has nothing to work on. Return the tensors that it needs from loss, as in "
            '(sum, count, {"logits": logits, "labels": labels}).'
        )
    return joined


def _checked_metrics(computed: Any, taken: Mapping[str, float]) -> dict[str, float]:
    try:
        figures = {str(k): math.nan if v is None else float(v) for k, v in computed.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"metrics must return a dict of numbers, but it returned {computed!r:.200}."
        ) from None
    if repeated := sorted(figures.keys() & taken.keys()):
        raise InputError(f"metrics returned {repeated[0]!r}, which loss logs already. Rename one.")
    return figures
