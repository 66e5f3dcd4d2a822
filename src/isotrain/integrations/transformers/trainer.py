"""Run Trainer's own loop, with isotrain's micro-batches as its gradient accumulation steps.

This overrides private methods of Trainer, which has no public way to count targets, to leave
filler batches out of its totals, or to make a loader that Accelerate doesn't pad.
"""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainingArguments, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from isotrain.data.indexed import is_ray_data
from isotrain.data.sources import is_a
from isotrain.errors import InputError
from isotrain.integrations.optimizers import Groups, starting_settings
from isotrain.integrations.steps import Pass, StepPlan, announce, require_batch_size
from isotrain.integrations.targets import Counter, CountTargets, counter_for
from isotrain.integrations.transformers.batch_size import BatchArguments
from isotrain.integrations.transformers.checkpoints import (
    checkpoint_folder,
    last_complete,
    read_recipe,
    restore_patience,
    stops_early,
    write_recipe,
)
from isotrain.integrations.transformers.evaluation import evaluation_loop
from isotrain.integrations.transformers.micro_batches import MicroBatches
from isotrain.integrations.transformers.refusals import (
    require_supported,
    require_whole_model,
    unneeded_set_aside,
)
from isotrain.integrations.transformers.reporting import Reporter
from isotrain.integrations.transformers.schedule import check_schedule, schedule_settings
from isotrain.integrations.transformers.startup import UNSEEDED, drew_without_seed, join_workers
from isotrain.system.overrides import replaced
from isotrain.user_loop.current import current_worker, keeps_reports
from isotrain.workers.sharing import indexed_together


class Trainer(transformers.Trainer):
    """A step has `global_batch_size` rows, in micro-batches of `per_device_train_batch_size`.

    By default that is the batch that `transformers.Trainer` would have, or a resumed checkpoint's.
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        global_batch_size: int | None = None,
        count_targets: CountTargets | None = None,
        **options: Any,
    ) -> None:
        if global_batch_size is not None:
            require_batch_size(global_batch_size)
        self._unseeded = model is not None and drew_without_seed()
        current_worker()  # It sets up the process group, which the arguments look for.
        args = args or TrainingArguments(output_dir="tmp_trainer")
        self._size_is_given = global_batch_size is not None
        require_supported(args, size_is_given=self._size_is_given)
        join_workers(args)
        self._count_targets = count_targets
        self._batches: MicroBatches
        self._waiting: list[Pass | None] = []
        self._pass: Pass | None = None
        self._training_step_calls = 0
        self._saved_recipe: dict[str, Any] | None = None
        self._made_optimizer: Any = None
        self._stopped_early = False
        rows = _indexed(train_dataset), _indexed(eval_dataset)
        super().__init__(model, args, data_collator, *rows, *others, **options)
        require_whole_model(self)
        self._arguments = self._batch_arguments()
        self.global_batch_size = global_batch_size or self._arguments.total
        if keeps_reports():
            self.add_callback(Reporter())
        generates = isinstance(self, transformers.Seq2SeqTrainer)
        if isinstance(args, Seq2SeqTrainingArguments) and not generates:
            # Otherwise predict_with_generate and the generation settings would be ignored.
            self.__class__ = _generating(type(self))
            if args.generation_config is not None:
                built: Any = self.model
                config: Any = args.generation_config
                built.generation_config = Seq2SeqTrainer.load_generation_config(config)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> TrainOutput:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = last_complete(self.args.output_dir) or True
        if isinstance(checkpoint, os.PathLike):
            checkpoint = os.fspath(checkpoint)
        if checkpoint and self.optimizer is not None and self.optimizer is self._made_optimizer:
            # An earlier call's would hide a change in the arguments, and its state is replaced.
            self.optimizer = self.lr_scheduler = None
        with unneeded_set_aside(self.args):
            return super().train(checkpoint, *args, **options)

    def _inner_training_loop(self, *args: Any, **options: Any) -> TrainOutput:
        """By now `model_init` has run, and a hyperparameter search has set its arguments."""
        require_supported(self.args, size_is_given=self._size_is_given)
        checkpoint = options["resume_from_checkpoint"]
        self._saved_recipe = read_recipe(checkpoint) if checkpoint else None
        self._arguments, self._stopped_early = self._batch_arguments(), False
        if not self._size_is_given:
            self.global_batch_size = self._arguments.choose(self._saved_recipe)
        if self._unseeded and not checkpoint:
            announce(UNSEEDED)
        plan = self._own_batches(self.get_train_dataloader()).plan
        with ExitStack() as stack:
            if (gpus := self._arguments.gpus) > 1:
                announce(
                    f"This process trains on one of its {gpus} GPUs. To use them all for the "
                    f"same model, start it with torchrun --nproc-per-node {gpus}."
                )
                stack.enter_context(replaced(self.args, "_n_gpu", 1))
                stack.enter_context(replaced(self, "_train_batch_size", self._arguments.per_device))
            stack.enter_context(
                replaced(self.args, "gradient_accumulation_steps", plan.most_passes)
            )
            if checkpoint and stops_early(self):  # The extra evaluation would use up patience.
                stack.enter_context(replaced(self.args, "eval_on_start", False))
            return super()._inner_training_loop(*args, **options)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        self._batches = self._own_batches(dataloader)
        plan = self._batches.plan
        plan.sample_rows()
        plan.announce_limits([self._module], "per_device_train_batch_size")
        plan.statistics.watch([self._module])
        return super().set_initial_training_values(args, dataloader)

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        is_made = self.optimizer is None or self.optimizer is self._made_optimizer
        try:
            prepared = super()._prepare_for_training(*args, **options)  # type: ignore[no-untyped-call]
        finally:  # After a refusal, the user may correct the arguments and try again.
            self._made_optimizer = self.optimizer if is_made else None
        self._optimizer_settings()
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._saved_recipe is not None:
            self._batches.plan.require_same(self._saved_recipe, self._optimizer_settings())
            check_schedule(self._saved_recipe, self)
        self._stopped_early = restore_patience(self)
        super()._load_optimizer_and_scheduler(checkpoint)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.should_save:  # First, so that no complete checkpoint is without it.
            recipe = self._batches.plan.recipe(self._optimizer_settings())
            recipe |= schedule_settings(self)
            recipe |= {} if self._size_is_given else self._arguments.record
            folder = checkpoint_folder(self._get_output_dir(trial), self.state.global_step)
            write_recipe(folder, recipe)
        with replaced(self.args, "gradient_accumulation_steps", self._arguments.accumulation):
            super()._save_checkpoint(model, trial)

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        # Trainer checks only after a step, so a finished run would take one more.
        if self._stopped_early or self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **options)  # type: ignore[no-untyped-call]

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.global_batch_size

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.skip_once = num_batches // dataloader.plan.most_passes
        return dataloader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        self._waiting, self._training_step_calls = list(self._batches.passes), 0
        return batches, None

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        self._training_step_calls += 1
        self._require_one_training_step()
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
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if generates and self.args.process_index:
            # `prediction_step` does this after the first batch, which is worker 0's. It changes
            # the default length of the later ones.
            config: Any = self._module.generation_config
            config.update(**config._get_default_generation_params(), defaults_only=True)
        count = self._counter()
        with self._mean_losses():
            return evaluation_loop(
                self, dataloader, count, prediction_loss_only, ignore_keys, metric_key_prefix
            )

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0 if self._filling else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        self._require_one_training_step()  # Trainer comes here after each call of it.
        self._training_step_calls = 0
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
        order = "sequential" if args.train_sampling_strategy == "sequential" else "random"
        with replaced(args, "train_sampling_strategy", order):
            sampler = sampler_fn(dataset) if is_training else None
        loader: DataLoader[Any] = DataLoader(
            dataset,
            batch_size // max(1, args.n_gpu),
            sampler=sampler,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        if not is_training:
            return loader
        seeds = args.seed, args.data_seed
        plan = StepPlan(loader, self.global_batch_size, *seeds, drop_last=args.dataloader_drop_last)
        return MicroBatches(plan, dataset, self._counter(), args.device)

    @property
    def _module(self) -> nn.Module:
        assert self.model is not None
        return self.model

    @property
    def _filling(self) -> bool:
        return self._pass is None or self._pass.micro_batch is None

    def _batch_arguments(self) -> BatchArguments:
        args, gpus = self.args, max(1, self.args.n_gpu)
        per_device = self._train_batch_size // gpus
        return BatchArguments(per_device, args.gradient_accumulation_steps, args.world_size, gpus)

    def _optimizer_settings(self) -> Groups:
        return starting_settings([self.optimizer])

    def _require_one_training_step(self) -> None:
        if self._training_step_calls == 1:
            return
        if self._training_step_calls or self.args.world_size * self._batches.plan.most_passes > 1:
            raise InputError(
                "An overridden training_step must call super().training_step exactly once, which "
                "weights the micro-batch's loss. Move other passes into compute_loss."
            )
        if self.state.global_step == self._initial_global_step:  # A lone pass needs no weight.
            announce(
                "training_step doesn't call super().training_step, so this script can run only "
                "on one worker with one micro-batch a step, and a resume may draw other dropout."
            )

    def _counter(self) -> Counter:
        return counter_for([self._module], self._count_targets)

    def _as_items(self, batch: Any, targets: float) -> Tensor | None:
        """`num_items_in_batch` for this batch alone, so that the model's loss is a plain mean."""
        return torch.tensor(targets, device=self.args.device) if "labels" in batch else None

    def _mean_losses(self) -> AbstractContextManager[None]:
        """Stop `compute_loss` multiplying by the worker count, which is wrong for a mean loss."""
        return replaced(self.args, "average_tokens_across_devices", False)

    @staticmethod
    def _own_batches(loader: Any) -> MicroBatches:
        if not isinstance(loader, MicroBatches):
            raise InputError(
                "get_train_dataloader is overridden, so isotrain can't choose the rows. Remove "
                "it, and put its work in the dataset or the data_collator."
            )
        return loader


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """With `predict_with_generate`, each batch gets the ids that it would get in one process."""


def _generating(kind: type[Trainer]) -> type[Trainer]:
    """`kind`, or a user's subclass of it, with Seq2SeqTrainer's methods."""
    return Seq2SeqTrainer if kind is Trainer else type(kind.__name__, (kind, Seq2SeqTrainer), {})


def _indexed(dataset: Any) -> Any:
    if isinstance(dataset, dict):
        return {name: _indexed(part) for name, part in dataset.items()}
    if is_ray_data(dataset):
        return indexed_together(dataset, "the Ray Dataset")
    return dataset
