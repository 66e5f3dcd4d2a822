"""The mixin that gives a Lightning strategy isotrain's steps, seeds and loss weighting.

Lightning has no public way to run a second micro-batch within a step, so this uses its private
`_current_fx_name` and `_on_before_batch_transfer`, and two flags of its connectors and loops.
"""

import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from isotrain.errors import InputError
from isotrain.integrations.lightning.cluster import RunningWorkers
from isotrain.integrations.lightning.feeds import EvaluationFeed, TrainingFeed
from isotrain.integrations.lightning.logs import StepLogs
from isotrain.integrations.lightning.reporting import Reporter
from isotrain.integrations.optimizers import Groups, starting_settings
from isotrain.integrations.rows import RowReader
from isotrain.integrations.steps import Pass, StepPlan, require_batch_size
from isotrain.integrations.targets import CountTargets, counter_for
from isotrain.system.overrides import environment, replaced
from isotrain.workers.machine import LOOPBACK_COLLECTIVES

_RECIPE_KEY = "isotrain_recipe"


@dataclass(frozen=True)
class StepOptions:
    global_batch_size: int
    seed: int | None
    count_targets: CountTargets | None

    def __post_init__(self) -> None:
        require_batch_size(self.global_batch_size)


class Stepping(ParallelStrategy):
    """List it before the Lightning strategy among a class's bases."""

    averages_gradients = True

    def __init__(self, options: StepOptions, workers: RunningWorkers, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cluster_environment, self.parallel_devices = workers, [workers.device]
        self._options = options
        self._reporter = Reporter()
        self._until_teardown = ExitStack()
        self._feed: TrainingFeed | None = None
        self._saved_recipe: dict[str, Any] | None = None
        self._optimizer_settings: Groups = []
        self._evaluating: Pass
        self._logs: StepLogs
        self._step_arguments: tuple[Any, ...]

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[0]

    @property
    def module(self) -> L.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def run_module(self, call: Callable[[], Any]) -> Any:
        """Every call of one of the module's step methods goes through here."""
        return call()

    def _configure_launcher(self) -> None:
        """Start no processes, since the workers are already running."""

    def setup_environment(self) -> None:
        trainer = self.module.trainer
        _require_supported(trainer, self.module)
        trainer._accelerator_connector.use_distributed_sampler = False
        # Weights gathered under inference mode could not be used for training afterwards.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        trainer.callbacks.append(self._reporter)  # type: ignore[attr-defined]
        self._saved_recipe = None
        if self.world_size == 1:
            self._until_teardown.enter_context(environment(LOOPBACK_COLLECTIVES))
        super().setup_environment()

    def teardown(self) -> None:
        # Otherwise Lightning takes the reporter for a second ModelCheckpoint in ckpt_path="best".
        trainer: Any = self.module.trainer
        trainer.callbacks = [other for other in trainer.callbacks if other is not self._reporter]
        with self._until_teardown:
            super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer, options = self.module.trainer, self._options
        if trainer.predicting:
            return dataloader
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if options.seed is None else options.seed
        count = counter_for([self.module], options.count_targets)
        if trainer.training:
            plan = StepPlan(dataloader, options.global_batch_size, seed)
            if self._feed and trainer.global_step and len(self._feed) != plan.order.steps_per_epoch:
                raise InputError(
                    f"An epoch had {len(self._feed)} steps and now has "
                    f"{plan.order.steps_per_epoch}, but isotrain picks rows by step number. Keep "
                    "the training data the same size, or continue with a new Trainer."
                )
            # A loader that is made again each epoch may well have other rows.
            if not trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
                plan.sample_rows()
            plan.statistics.watch([self.module])
            self._feed = TrainingFeed(plan, dataloader.dataset, count, trainer, self.root_device)
            return self._feed
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        reader, on_batch = RowReader(dataloader, seed), partial(setattr, self, "_evaluating")
        batches = limit if isinstance(limit, int) else None
        return EvaluationFeed(reader, dataloader.dataset, count, batches, on_batch)

    def on_train_start(self) -> None:
        if self._feed is None or id(self.module.trainer.train_dataloader) != id(self._feed):
            raise InputError(
                "isotrain trains on one DataLoader, not on a list or a dict of them. Join their "
                "datasets with torch.utils.data.ConcatDataset or StackDataset."
            )
        if self._saved_recipe is not None:
            self._feed.plan.require_same(self._saved_recipe, self._optimizer_settings)
        self._feed.plan.announce_limits([self.module], "the DataLoader's batch_size")
        super().on_train_start()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the first micro-batch. `backward` runs the rest, after Lightning clears gradients."""
        assert self._feed is not None
        _require_no_accumulation(self.module.trainer)  # A callback can change it.
        batch, self._step_arguments, self._logs = args[0], args[1:], StepLogs(self.module)
        return self._forward(self._feed.step.passes[0], batch)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self._feed is not None
        step, loss = self._feed.step, closure_loss
        workers = self.world_size if self.averages_gradients else 1
        for work in step.passes:
            if work is not step.passes[0]:
                step.seed_for(work, "transfer")
                batch = self.precision_plugin.convert_input(work.batch)
                batch = self.module._on_before_batch_transfer(batch, dataloader_idx=0)
                output = self._forward(work, self.batch_to_device(batch))
                loss = output if isinstance(output, Tensor) else output["loss"]
            super().backward(loss * (step.share(work) * workers), optimizer, *args, **kwargs)
        with self._in_training_step():
            self._logs.publish()
        step.end_passes()
        return closure_loss.detach()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_module(partial(super().predict_step, *args, **kwargs))

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._feed is not None:
            checkpoint[_RECIPE_KEY] = self._feed.plan.recipe(self._optimizer_settings)
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        self._saved_recipe = checkpoint.get(_RECIPE_KEY)
        return checkpoint

    def _forward(self, work: Pass, batch: Any) -> Any:
        assert self._feed is not None
        step = self._feed.step
        call = partial(super().training_step, batch, *self._step_arguments)
        step.begin(work)
        with self._in_training_step(), self._logs.recording(work):
            if work is step.passes[-1]:
                output = self.run_module(call)
            else:
                with self.block_backward_sync():  # DDP reads this flag in the forward pass.
                    output = self.run_module(call)
        if output is None:
            raise InputError(
                "training_step returned None, but other workers wait for this one's gradients. "
                "To leave a batch out, have count_targets give 0 for it."
            )
        return output

    def _evaluate(self, call: Callable[[], Any]) -> Any:
        logs = StepLogs(self.module)
        with logs.recording(self._evaluating):
            output = self.run_module(call)
        logs.publish()
        return output

    def _in_training_step(self) -> AbstractContextManager[None]:
        """`self.log` stores each value under the name of the hook that is running."""
        return replaced(self.module, "_current_fx_name", "training_step")

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        super().setup_optimizers(trainer)
        self._optimizer_settings = starting_settings(self.optimizers)
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self.optimizers):
            raise InputError(
                "LBFGS uses the loss that training_step returns, which covers one micro-batch "
                "and differs between workers. Choose an optimiser that uses only gradients."
            )


def _require_supported(trainer: L.Trainer, module: L.LightningModule) -> None:
    _require_no_accumulation(trainer)
    if trainer.state.fn == TrainerFn.FITTING and not module.automatic_optimization:
        raise InputError(
            "With automatic_optimization=False, isotrain can't weight the loss or decide where a "
            "step ends. Use automatic optimisation, or write the loop with the Accelerate adapter."
        )
    for name in ("training_step", "validation_step", "test_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            raise InputError(f"isotrain reads the data, so {name} can't take dataloader_iter.")
    for name in ("limit_val_batches", "limit_test_batches"):
        if 0 < getattr(trainer, name) < 1:
            raise InputError(
                f"A fraction for {name} would be rounded differently on each number of workers. "
                "Give a whole number of batches."
            )
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise InputError("overfit_batches replaces the sampler. Train on a Subset instead.")
    if trainer._accelerator_connector._layer_sync is not None:
        raise InputError(
            "sync_batchnorm pools the rows that workers happen to hold at the same time, so the "
            "result would depend on their number. Remove it."
        )


def _require_no_accumulation(trainer: L.Trainer) -> None:
    if trainer.accumulate_grad_batches != 1:
        raise InputError(
            "Remove accumulate_grad_batches, and multiply it into global_batch_size: each step "
            "accumulates as many micro-batches as that takes."
        )
