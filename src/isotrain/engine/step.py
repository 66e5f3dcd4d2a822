"""One training step. Its rows, seeds and learning rate follow from the recipe and its number."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from isotrain.engine.feed import Feed
from isotrain.engine.plan import PlannedPass
from isotrain.engine.schedule import Schedule
from isotrain.engine.seeds import derive, seed_pass
from isotrain.strategies.base import Strategy
from isotrain.strategies.objective import PassInfo
from isotrain.workers import group

Value = TypeVar("Value")


class StopSaveRequest(NamedTuple):
    """A worker's request that all workers stop or save. It is summed along with the gradients."""

    stop: bool = False
    save: bool = False


@dataclass(frozen=True)
class StepResult:
    step: int
    learning_rate: float
    tokens: int
    loss: float
    grad_norm: float
    request: StopSaveRequest
    terms: Mapping[str, float]


class PendingResult:
    """A step's result while it is copied from the device. Only `wait` blocks on the device."""

    def __init__(
        self,
        step: int,
        learning_rate: float,
        tokens: int,
        scalars: Tensor,
        terms: Mapping[str, float] | None = None,
    ) -> None:
        self._known = step, learning_rate, tokens
        self._terms = terms or {}
        self._scalars = scalars.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if scalars.is_cuda else None

    def wait(self) -> StepResult:
        if self._arrived is not None:
            self._arrived.synchronize()
        grad_norm, loss, *request = self._scalars.tolist()
        return StepResult(
            *self._known, loss, grad_norm, StopSaveRequest(*map(bool, request)), self._terms
        )


@dataclass(frozen=True)
class Stepper:
    strategy: Strategy
    feed: Feed
    schedule: Schedule

    def take(self, step: int, request: StopSaveRequest) -> PendingResult:
        feed, strategy = self.feed, self.strategy
        rows = feed.stream.draw(step).rows
        # Every worker divides its losses by the whole step's number of targets. If only the loss
        # can count them, divide by the number of rows here, and correct that in the update.
        known_counts = feed.examples.target_counts(rows)
        divisor = float(len(rows) if known_counts is None else known_counts.sum()) or 1.0
        totals = torch.tensor([0.0, *request]).to(feed.device, non_blocking=True)
        counted = {}

        for planned, batch in feed.passes(step):
            seed_pass(feed.seed, step, planned.index)
            output = strategy.forward(batch, self._pass_info(step, planned))
            loss = output.loss_sum * 0.0 if planned.index is None else output.loss_sum / divisor
            strategy.backward(loss, last=planned.last)
            totals[0] += loss.detach()
            if planned.index is not None:
                counted[planned.index] = output.target_count, output.terms

        correction, terms = 1.0, None
        if known_counts is None:
            count, terms = add_up(in_order(group.gather(counted)))
            correction = count / divisor or 1.0

        learning_rate = self.schedule.rate(step)
        grad_norm, totals = strategy.update(learning_rate, totals, correction)
        totals[0] /= correction
        scalars = torch.cat([grad_norm.float().reshape(1), totals])
        tokens = int(feed.examples.lengths(rows).sum())
        return PendingResult(step, learning_rate, tokens, scalars, terms)

    def _pass_info(self, step: int, planned: PlannedPass) -> PassInfo:
        key = self.feed.seed, "step", step
        seeds = [(len(each.rows), derive(*key, each.index)) for each in planned.micro_batches]
        return PassInfo(self.feed.device, seeds)


def in_order(shares: Iterable[Mapping[int, Value]]) -> list[Value]:
    """Merge the workers' results in index order, so that sums round alike on any worker count."""
    merged = {index: value for share in shares for index, value in share.items()}
    return [merged[index] for index in sorted(merged)]


def add_up(
    counted: Sequence[tuple[float | None, Mapping[str, float]]],
) -> tuple[float, dict[str, float]]:
    """Sum the passes' (target count, terms) pairs. Returns the total and each term's mean."""
    count = sum(count or 0.0 for count, _ in counted)
    names = dict.fromkeys(name for _, terms in counted for name in terms)
    sums = {name: sum(terms.get(name, 0.0) for _, terms in counted) for name in names}
    return count, {name: total / (count or 1.0) for name, total in sums.items()}
