"""What Trainer iterates in place of its training DataLoader."""

from collections.abc import Iterator
from typing import Any

import torch

from isotrain.integrations.steps import Pass, PlannedStep, StepPlan
from isotrain.integrations.targets import Counter


class MicroBatches:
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
