"""What Lightning iterates in place of the user's DataLoaders."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import lightning as L
import torch

from isotrain.integrations.rows import RowReader
from isotrain.integrations.steps import Pass, PlannedStep, StepPlan
from isotrain.integrations.targets import Counter
from isotrain.workers import group


class TrainingFeed:
    """Yields one item per optimiser step: this worker's first micro-batch. `step` has the rest.

    So `limit_train_batches`, `val_check_interval` and `batch_idx` count steps on any layout.
    """

    step: PlannedStep

    def __init__(
        self, plan: StepPlan, dataset: Any, count: Counter, trainer: L.Trainer, device: torch.device
    ) -> None:
        self.plan, self.dataset = plan, dataset
        self._count, self._trainer, self._device = count, trainer, device

    def __len__(self) -> int:
        return self.plan.order.steps_per_epoch

    def __iter__(self) -> Iterator[Any]:
        """Resume from `global_step` alone. Lightning's other counters depend on when it saved."""
        while True:
            length = int(self._trainer.num_training_batches)
            epoch, done = divmod(self._trainer.global_step, length)
            steps = self.plan.rest_of_epoch(epoch * len(self) + done + 1, self._count, self._device)
            for self.step in islice(steps, length - done):
                self.step.seed_for(self.step.passes[0], "transfer")
                yield self.step.passes[0].batch

    def state_dict(self) -> dict[str, Any]:
        """Nothing to keep, but without this Lightning warns that resuming will replay rows."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EvaluationFeed:
    """Deals the batches to the workers in turn. A worker that is one short gets a filler batch."""

    def __init__(
        self,
        reader: RowReader,
        dataset: Any,
        count: Counter,
        limit: int | None,
        on_batch: Callable[[Pass], None],
    ) -> None:
        self.dataset = dataset
        self._reader, self._count, self._on_batch = reader, count, on_batch
        self._batches = len(range(reader.batches_in_order)[:limit])

    def __len__(self) -> int:
        return -(-self._batches // group.world_size())

    def __iter__(self) -> Iterator[Any]:
        for index, batch, rows in self._reader.own_evaluation(self._batches):
            self._on_batch(Pass(batch, index, self._count(batch, rows)))
            yield batch
        if 0 < self._batches % group.world_size() <= group.rank():
            filler = self._reader.read_now(0, self._reader.rows_in_order(0))
            self._on_batch(Pass(filler, None, 0))
            yield filler
