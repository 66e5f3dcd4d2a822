"""Steps and evaluation for a hand-written loop around Accelerate's `Accelerator`.

steps = Steps(accelerator, train_loader, global_batch_size=32)
for epoch in range(steps.epochs_done, 3):
    for step in steps:
        for batch in step:
            step.backward(model(**batch).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
"""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from isotrain.errors import InputError
from isotrain.integrations.optimizers import Groups, starting_settings
from isotrain.integrations.rows import RowReader, measure_all, weighted_mean
from isotrain.integrations.steps import PlannedStep, StepPlan, require_world_size, total
from isotrain.integrations.targets import CountTargets, counter_for
from isotrain.system.overrides import replaced
from isotrain.user_loop.current import current_worker

__all__ = ["Steps", "evaluate"]


class Steps:
    """Iterate it for one epoch of optimiser steps. `accelerator.save_state` saves its position.

    Don't pass `loader` to `accelerator.prepare`. Its batch size is the micro-batch size.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        loader: DataLoader[Any],
        *,
        global_batch_size: int,
        seed: int = 0,
        count_targets: CountTargets | None = None,
    ) -> None:
        _require_supported(accelerator)
        if accelerator.gradient_accumulation_steps != 1:
            raise InputError(
                "Remove gradient_accumulation_steps from the Accelerator, and multiply it into "
                "global_batch_size: each step accumulates as many micro-batches as that takes."
            )
        self._accelerator, self._count_targets = accelerator, count_targets
        self._plan = StepPlan(loader, global_batch_size, seed)
        self._plan.sample_rows()
        self._done = 0
        self._models: list[nn.Module] = []
        self._wrappers: list[DistributedDataParallel] = []
        accelerator.register_for_checkpointing(self)
        accelerator.register_load_state_pre_hook(lambda *_: self._optimizer_settings())

    def __len__(self) -> int:
        return self._plan.order.steps_per_epoch

    @property
    def epochs_done(self) -> int:
        self._optimizer_settings()  # The loop may go on to set each epoch's rate by hand.
        return self._done // len(self)

    def __iter__(self) -> Iterator["Step"]:
        models, schedulers = _prepared(self._accelerator)
        starting_settings(self._accelerator._optimizers, in_loop=True)
        for scheduler in schedulers:
            scheduler.split_batches = True  # Otherwise each `step()` advances once per worker.
        if not self._models:
            self._plan.announce_limits(models, "the DataLoader's batch_size")
        if self._models != models:
            self._models, self._wrappers = models, _ddp_wrappers(models)
        self._plan.statistics.watch(models)
        count = counter_for(models, self._count_targets)
        for planned in self._plan.rest_of_epoch(self._done + 1, count, self._accelerator.device):
            # Closed here too, in case the user's code still holds an unfinished `iter(step)`.
            with ExitStack() as no_sync:
                yield Step(self._accelerator, planned, self._wrappers, no_sync, self._finish)
            if self._done != planned.number:
                raise InputError(
                    f"Step {planned.number} was left unfinished. Run all of `for batch in step`: "
                    "other workers wait for this one's gradients."
                )

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self._done, "recipe": self._plan.recipe(self._optimizer_settings())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._plan.require_same(state["recipe"], self._optimizer_settings())
        self._done = state["steps_done"]

    def _optimizer_settings(self) -> Groups:
        return starting_settings(self._accelerator._optimizers)

    def _finish(self, number: int) -> None:
        self._done = number


class Step:
    """Iterate it for this worker's micro-batches, already on the device."""

    loss: float
    """The step's mean loss over all workers' targets. It is set once the micro-batches have run."""

    def __init__(
        self,
        accelerator: Accelerator,
        planned: PlannedStep,
        wrappers: list[DistributedDataParallel],
        no_sync: ExitStack,
        on_finish: Callable[[int], None],
    ) -> None:
        self.number = planned.number
        """The step's number, counted from 1 over all epochs."""
        self.targets = planned.targets
        self._accelerator, self._planned = accelerator, planned
        self._wrappers, self._no_sync, self._on_finish = wrappers, no_sync, on_finish
        self._share: float | None = None
        self._parts: list[Tensor] = []

    def __iter__(self) -> Iterator[Any]:
        accelerator, planned = self._accelerator, self._planned
        for work in planned.passes:
            with self._no_sync as stack:
                if work is not planned.passes[-1]:
                    stack.enter_context(replaced(accelerator, "sync_gradients", False))
                    for wrapper in self._wrappers:
                        stack.enter_context(wrapper.no_sync())
                before, self._share = len(self._parts), planned.share(work)
                planned.begin(work)
                device = accelerator.device
                yield send_to_device(work.batch, device, non_blocking=device.type == "cuda")
                self._share = None
            if len(self._parts) == before:
                raise InputError(
                    "Call step.backward(loss) for every batch, in place of accelerator.backward: "
                    "it weights the batch by its share of the step's targets."
                )
        self.loss = total(float(sum(self._parts)), accelerator.device)
        planned.end_passes()
        self._on_finish(self.number)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate `loss`, which must be the mean over the current batch's targets."""
        if self._share is None:
            raise InputError("Call step.backward(loss) inside `for batch in step`.")
        part = loss * self._share
        self._parts.append(part.detach().float())
        # DistributedDataParallel divides the sum of gradients by the number of workers.
        self._accelerator.backward(part * self._accelerator.num_processes)


def evaluate(
    accelerator: Accelerator,
    loader: DataLoader[Any],
    measure: Callable[[Any], Mapping[str, Any]],
    *,
    count_targets: CountTargets | None = None,
) -> dict[str, Any]:
    """Call `measure(batch)` on each batch once, in eval mode, and combine what it returns.

    A scalar, such as a loss, must be a mean over the batch's targets, and becomes the mean over
    all targets. Per-row tensors, such as logits, are joined in row order and padded with -100.
    """
    _require_supported(accelerator)
    models, _ = _prepared(accelerator)
    count = counter_for(models, count_targets)

    def counted(batch: Any, rows: int) -> tuple[float, dict[str, Tensor]]:
        targets = count(batch, rows)
        values = measure(send_to_device(batch, accelerator.device))
        if not isinstance(values, Mapping):
            raise InputError(
                f"measure must return a dict, such as {{'loss': loss}}, not a "
                f"{type(values).__name__}."
            )
        return targets, {name: torch.as_tensor(value) for name, value in values.items()}

    def forward(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        # DDP would broadcast buffers, and so wait for workers that have no batch.
        if wrapper.module in modules:
            return wrapper.module(*args, **kwargs)
        return ddp_forward(wrapper, *args, **kwargs)

    modules = set(nn.ModuleList(models).modules())
    ddp_forward: Callable[..., Any] = DistributedDataParallel.forward
    with ExitStack() as stack, torch.no_grad():
        # Not `_ddp_wrappers`: a wrapper that it missed would hang the workers here.
        stack.enter_context(replaced(DistributedDataParallel, "forward", forward))
        for module in modules:
            stack.callback(setattr, module, "training", module.training)
        for model in models:
            model.eval()
        batches = measure_all(RowReader(loader, 0), counted)
    return {
        name: _joined([values[name] for _, values in batches])
        if first.ndim
        else weighted_mean((values[name], targets) for targets, values in batches)
        for name, first in batches[0][1].items()
    }


def _ddp_wrappers(models: list[nn.Module]) -> list[DistributedDataParallel]:
    """An Accelerator keeps no reference to the wrappers that it makes, so search for them.

    A wrapper hidden by `gc.freeze` is missed, and then all-reduces after every micro-batch.
    """
    modules = set(nn.ModuleList(models).modules())
    wrappers = (o for o in gc.get_objects() if type(o) is DistributedDataParallel)
    return [wrapper for wrapper in wrappers if getattr(wrapper, "module", None) in modules]


def _joined(parts: list[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    rows = [row for part in parts for row in part]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)


def _prepared(accelerator: Accelerator) -> tuple[list[nn.Module], list[Any]]:
    """The prepared models and schedulers, which Accelerate lists only in private attributes."""
    if not accelerator._models:
        raise InputError(
            "No model has been prepared, so workers would not share gradients. Call "
            "accelerator.prepare(model, optimizer) first."
        )
    return list(accelerator._models), list(accelerator._schedulers)


def _require_supported(accelerator: Accelerator) -> None:
    kind = accelerator.distributed_type
    replicated = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
    if kind not in replicated or accelerator.parallelism_config is not None:
        raise InputError(
            f"The Accelerate adapter keeps a whole model on each CPU or CUDA worker, and can't "
            f"use {kind.value if kind not in replicated else 'parallelism_config'}. Remove it, "
            "or shard with isotrain.train or the Lightning adapter."
        )
    require_world_size(
        accelerator.num_processes,
        current_worker().world_size,
        "Make the Accelerator inside the worker, and on CPU give it cpu=True.",
    )
