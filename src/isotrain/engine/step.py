"""One training step: a pure function of the recipe and the step's number."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.engine.counting import Counted, add_up
from isotrain.engine.feed import Feed
from isotrain.engine.order import RowOrder
from isotrain.engine.schedule import Schedule
from isotrain.engine.seeds import derive, seed_everything
from isotrain.strategies.base import Strategy
from isotrain.workers import group


class StopSaveRequest(NamedTuple):
    """A worker's request that all workers stop or save. It is summed along with the gradients."""

    stop: bool = False
    save: bool = False


@dataclass(frozen=True)
class Outcome:
    step: int
    learning_rate: float
    tokens: int
    loss: float
    grad_norm: float
    votes: StopSaveRequest
    terms: Mapping[str, float]


class PendingOutcome:
    """A step's figures on their way to the host. Only `wait` waits for the device."""

    def __init__(
        self,
        step: int,
        learning_rate: float,
        tokens: int,
        figures: Tensor,
        terms: Mapping[str, float] | None = None,
    ) -> None:
        self._known = step, learning_rate, tokens
        self._terms = terms or {}
        self._figures = figures.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if figures.is_cuda else None

    def wait(self) -> Outcome:
        if self._arrived is not None:
            self._arrived.synchronize()
        grad_norm, loss, *votes = self._figures.tolist()
        return Outcome(
            *self._known, loss, grad_norm, StopSaveRequest(*map(bool, votes)), self._terms
        )


@dataclass(frozen=True)
class Stepper:
    strategy: Strategy
    feed: Feed
    order: RowOrder
    schedule: Schedule

    def take(self, step: int, votes: StopSaveRequest) -> PendingOutcome:
        rows = self.order.rows_of(step)
        # Every worker knows the whole step's weight, so the loss is divided once and no more.
        global_weight = float(self.feed.examples.weights(rows).sum()) or 1.0
        totals = torch.tensor([0.0, *votes]).to(self.feed.device, non_blocking=True)
        counts: list[tuple[int, Counted]] = []

        for work in self.feed.rounds_of_step(self.order, step, lockstep=self.strategy.lockstep):
            seed_everything(self.order.seed, "step", step, work.micro_batch or 0)
            seeds = [(size, derive(self.order.seed, "step", step, i)) for i, size in work.parts]
            loss_sum, counted = self.strategy.forward(work.batch | {"micro_batches": seeds})
            loss = loss_sum * 0.0 if work.micro_batch is None else loss_sum / global_weight
            self.strategy.backward(loss, last=work.last)
            totals[0] += loss.detach()
            if isinstance(counted, Counted) and work.micro_batch is not None:
                counts.append((work.micro_batch, counted))

        # Where only the loss can count, that weight was a guess, and the update corrects it.
        correction, terms = 1.0, None
        if self.feed.counted_by_loss:
            by_index = dict(pair for share in group.gather(counts) for pair in share)
            count, terms = add_up([by_index[index] for index in sorted(by_index)])
            correction = count / global_weight or 1.0

        learning_rate = self.schedule.rate(step)
        grad_norm, totals = self.strategy.update(learning_rate, totals, correction)
        totals[0] /= correction
        tokens = int(self.feed.examples.lengths(rows).sum())
        figures = torch.cat([grad_norm.float().reshape(1), totals])
        return PendingOutcome(step, learning_rate, tokens, figures, terms)
