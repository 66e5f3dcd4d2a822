"""Run Trainer's own loop, with isotrain's micro-batches as its gradient accumulation steps.

This overrides private methods of Trainer, which has no public way to count targets, to leave
filler batches out of its totals, or to make a loader that Accelerate doesn't pad.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, get_last_checkpoint

from isotrain.data.indexed import is_ray_data
from isotrain.data.sources import is_a
from isotrain.errors import InputError
from isotrain.integrations.steps import (
    Pass,
    PlannedStep,
    StepPlan,
    require_batch_size,
    require_world_size,
)
from isotrain.integrations.targets import Counter, CountTargets, counter_for
from isotrain.integrations.transformers.evaluation import evaluation_loop
from isotrain.integrations.transformers.refusals import require_supported
from isotrain.integrations.transformers.reporting import RECIPE_FILE, Reporter
from isotrain.system.overrides import replaced
from isotrain.user_loop.current import current_worker
from isotrain.workers.sharing import indexed_together


class Trainer(transformers.Trainer):
    """A step has `global_batch_size` rows, in micro-batches of `per_device_train_batch_size`."""

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        global_batch_size: int,
        count_targets: CountTargets | None = None,
        **options: Any,
    ) -> None:
        require_batch_size(global_batch_size)
        worker = current_worker()
        args = args or TrainingArguments(output_dir="tmp_trainer")
        require_supported(args)
        require_world_size(
            args.world_size,
            worker.world_size,
            "Make the TrainingArguments inside the worker, and on CPU give them use_cpu=True.",
        )
        self.global_batch_size, self._count_targets = global_batch_size, count_targets
        self._batches: _MicroBatches
        self._waiting: list[Pass | None] = []
        self._pass: Pass | None = None
        rows = _indexed(train_dataset), _indexed(eval_dataset)
        super().__init__(model, args, data_collator, *rows, *others, **options)
        self.add_callback(Reporter(lambda: self._batches.plan.recipe))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> TrainOutput:
        require_supported(self.args)
        plan = self._own_batches(self.get_train_dataloader()).plan
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir) or True
        if isinstance(checkpoint, str | os.PathLike):
            checkpoint = os.fspath(checkpoint)
            if (saved := Path(checkpoint, RECIPE_FILE)).is_file():
                plan.require_same(json.loads(saved.read_text()))
        plan.announce_limits([self._module], "per_device_train_batch_size")
        with replaced(self.args, "gradient_accumulation_steps", plan.most_passes):
            return super().train(checkpoint, *args, **options)

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        # Trainer checks max_steps only after a step, so a finished run would take one more.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **options)  # type: ignore[no-untyped-call]

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        self._batches = self._own_batches(dataloader)
        self._batches.plan.statistics.watch([self._module])
        return super().set_initial_training_values(args, dataloader)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.global_batch_size

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.skip_once = num_batches // dataloader.plan.most_passes
        return dataloader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        self._waiting = list(self._batches.passes)
        return batches, None

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        work = self._pass = self._waiting.pop(0)
        if work is None:
            return torch.zeros((), device=self.args.device)
        step = self._batches.step
        # DistributedDataParallel, and the logged loss, both take the mean over workers.
        weight = step.share(work) * self.args.world_size
        # Trainer divides the loss by this number just before the backward pass.
        divisor = 1 / weight if weight else math.inf
        with (
            self._mean_losses(),
            replaced(self, "current_gradient_accumulation_steps", divisor),
            replaced(self, "loss_is_scaled_for_ga", False),
        ):
            step.begin(work)
            loss = super().training_step(model, inputs, self._as_items(inputs, work.targets))
        if not self._waiting:
            step.end_passes()
        return loss

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        count = self._counter()
        with self._mean_losses():
            return evaluation_loop(
                self, dataloader, count, prediction_loss_only, ignore_keys, metric_key_prefix
            )

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0 if self._filling else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        if self._filling:
            inputs = {k: v[:0] if isinstance(v, Tensor) else v for k, v in inputs.items()}
        super()._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Count the targets in one batch. Only `prediction_step` calls this."""
        (batch,) = batch_samples
        if "labels" not in batch:
            return None
        return self._as_items(batch, self._counter()(batch, len(batch["labels"])))

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        args, dataset, collate = self.args, _indexed(dataset), self.data_collator
        if is_a(dataset, "datasets", "Dataset"):
            dataset = self._remove_unused_columns(dataset, description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description)
        loader: DataLoader[Any] = DataLoader(
            dataset,
            batch_size,
            sampler=sampler_fn(dataset) if is_training else None,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        if not is_training:
            return loader
        plan = StepPlan(loader, self.global_batch_size, args.seed, args.data_seed)
        return _MicroBatches(plan, dataset, self._counter(), args.device)

    @property
    def _module(self) -> nn.Module:
        assert self.model is not None
        return self.model

    @property
    def _filling(self) -> bool:
        return self._pass is None or self._pass.micro_batch is None

    def _counter(self) -> Counter:
        return counter_for([self._module], self._count_targets)

    def _as_items(self, batch: Any, targets: float) -> Tensor | None:
        """`num_items_in_batch` for this batch alone, so that the model's loss is a plain mean."""
        return torch.tensor(targets, device=self.args.device) if "labels" in batch else None

    def _mean_losses(self) -> AbstractContextManager[None]:
        """Stop `compute_loss` multiplying by the worker count, which is wrong for a mean loss."""
        return replaced(self.args, "average_tokens_across_devices", False)

    @staticmethod
    def _own_batches(loader: Any) -> "_MicroBatches":
        if not isinstance(loader, _MicroBatches):
            raise InputError(
                "get_train_dataloader is overridden, so isotrain can't choose the rows. Remove "
                "it, and put its work in the dataset or the data_collator."
            )
        return loader


class _MicroBatches:
    """This worker's batches for an epoch, the same number for every step, as Trainer expects."""

    step: PlannedStep
    passes: list[Pass | None]
    """The pass for each batch of the current step. None marks padding that all workers skip."""

    def __init__(self, plan: StepPlan, dataset: Any, count: Counter, device: torch.device) -> None:
        self.plan, self.dataset, self._count, self._device = plan, dataset, count, device
        self.skip_once = self._epoch = 0

    def __len__(self) -> int:
        return self.plan.order.steps_per_epoch * self.plan.most_passes

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        first = self._epoch * self.plan.order.steps_per_epoch + self.skip_once + 1
        self.skip_once, places = 0, self.plan.most_passes
        for step in self.plan.rest_of_epoch(first, self._count, self._device):
            # Padding comes first, since gradients are all-reduced in the step's last batch.
            self.step, self.passes = step, [*[None] * (places - len(step.passes)), *step.passes]
            for work in self.passes:
                yield (work or step.passes[0]).batch


def _indexed(dataset: Any) -> Any:
    if isinstance(dataset, dict):
        return {name: _indexed(part) for name, part in dataset.items()}
    if is_ray_data(dataset):
        return indexed_together(dataset, "the Ray Dataset")
    return dataset
