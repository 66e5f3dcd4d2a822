"""One training step. Its rows, seeds and learning rate follow from the recipe and its number."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from isotrain.engine.coupling import CoupledStep
from isotrain.engine.feed import Feed, to_device
from isotrain.engine.mixture import Mixture
from isotrain.engine.plan import PlannedPass, pass_tokens
from isotrain.engine.running_stats import RunningStatistics
from isotrain.engine.schedule import Schedule
from isotrain.engine.seeds import derive, scrambled, seed_everything, seed_pass
from isotrain.errors import PassTooLargeError
from isotrain.events import Listener, Notice
from isotrain.strategies.base import Strategy
from isotrain.strategies.objective import Coupling, LossOutput, PassInfo
from isotrain.strategies.state_hash import StateSums
from isotrain.system.memory import is_out_of_memory
from isotrain.workers import group
from isotrain.workers.process import free_memory as release_cached_memory

Value = TypeVar("Value")
Counted = tuple[float | None, Mapping[str, float]]
"""A pass's count of targets, and its terms."""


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
    state_hash: str | None = None
    """In an exact run, the hash of the trained weights after this step."""
    tokens_by_source: Mapping[str, int] = field(default_factory=dict)


class PendingResult:
    """A step's result while it is copied from the device. Only `wait` blocks on the device."""

    def __init__(
        self,
        step: int,
        learning_rate: float,
        tokens: int,
        scalars: Tensor,
        terms: Mapping[str, float] | None = None,
        state: StateSums | None = None,
        coupled_name: str | None = None,
        tokens_by_source: Mapping[str, int] | None = None,
    ) -> None:
        """`scalars` has the norm, the loss, the request and, with `coupled_name`, that term."""
        self._coupled_names = [coupled_name] if coupled_name else []
        self._known = step, learning_rate, tokens
        self._terms, self._by_source = terms or {}, tokens_by_source or {}
        self._scalars = scalars.to("cpu", non_blocking=True)
        self._state = state and state.to_host()
        self._arrived = torch.cuda.current_stream().record_event() if scalars.is_cuda else None

    def wait(self) -> StepResult:
        if self._arrived is not None:
            self._arrived.synchronize()
        grad_norm, loss, stop, save, *coupled = self._scalars.tolist()
        terms = {**self._terms, **dict(zip(self._coupled_names, coupled, strict=False))}
        state_hash = self._state.digest(self._known[0]) if self._state else None
        requested = StopSaveRequest(bool(stop), bool(save))
        return StepResult(
            *self._known, loss, grad_norm, requested, terms, state_hash, self._by_source
        )


@dataclass(frozen=True)
class Stepper:
    strategy: Strategy
    feed: Feed
    schedule: Schedule
    fixed_cut: str | None = None
    """Why the cut into micro-batches is part of the recipe, if it is."""
    keys_dropout: bool = False
    """Whether dropout is drawn by row. Otherwise it is drawn by micro-batch."""
    emit: Listener = lambda event: None
    on_pass: Callable[[PlannedPass, LossOutput], None] = lambda planned, output: None
    """Sees each finished pass but the fillers. After running out of memory, rows come again."""
    coupling: Coupling | None = None
    statistics: RunningStatistics = field(default_factory=RunningStatistics)

    def take(self, step: int, request: StopSaveRequest) -> PendingResult:
        feed = self.feed
        rows = feed.stream.draw(step).rows
        # Every worker divides its losses by the whole step's number of targets. If only the loss
        # can count them, divide by the number of rows here, and correct that in the update.
        known_counts = feed.examples.target_counts(rows)
        divisor = float(len(rows) if known_counts is None else known_counts.sum()) or 1.0
        coupled = self.coupling and CoupledStep(self.coupling, feed, step, divisor)

        while (accumulated := self._accumulate(step, divisor, request, coupled)) is None:
            release_cached_memory(feed.device)
        totals, counted = accumulated

        if coupled:
            coupled.solve()  # An idle worker has not joined in yet.
        self.strategy.finish_passes()
        self.statistics.end_step()
        correction, terms = 1.0, None
        if known_counts is None:
            count, terms = add_up(in_order(group.gather(counted)))
            correction = count / divisor or 1.0

        learning_rate = self.schedule.rate(step)
        grad_norm, totals = self.strategy.update(learning_rate, totals, correction)
        totals[0] /= correction
        if coupled:
            totals[0] += coupled.result.mean
            totals = torch.cat([totals, coupled.result.mean.reshape(1)])
        scalars = torch.cat([grad_norm.float().reshape(1), totals])
        lengths, stream = feed.examples.lengths(rows), feed.stream
        by_source = stream.by_source(rows, lengths) if isinstance(stream, Mixture) else None
        state, name = self.strategy.state_sums(), self.coupling.logged_as if self.coupling else None
        tokens = int(lengths.sum())
        return PendingResult(step, learning_rate, tokens, scalars, terms, state, name, by_source)

    def _accumulate(
        self, step: int, divisor: float, request: StopSaveRequest, coupled: CoupledStep | None
    ) -> tuple[Tensor, dict[int, Counted]] | None:
        """Run this worker's passes. Returns None if they must run again, in smaller sizes."""
        totals, counted = to_device(torch.tensor([0.0, *request]), self.feed.device), {}
        for planned, batch in self.feed.passes(step):
            try:
                output = self._forward(step, planned, batch)
                if coupled and planned.summarizing:
                    coupled.add(planned, output)
                    continue
                loss = output.loss_sum / divisor
                if coupled:
                    carried, output = coupled.carried_back(planned, output)
                    loss = loss + carried
                loss = loss * 0.0 if planned.index is None else loss
                self.strategy.backward(loss, last=planned.last)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or self.fixed_cut or len(planned.places) == 1:
                    raise
                self._shrink_passes(planned)
                if coupled:
                    coupled.own.clear()
                return None
            totals[0] += loss.detach()
            if planned.index is not None:
                counted[planned.index] = output.target_count, output.terms
                self.on_pass(planned, output)
        return totals, counted

    def _forward(self, step: int, planned: PlannedPass, batch: Any) -> LossOutput:
        self.statistics.begin_pass(planned.index)
        with torch.set_grad_enabled(not planned.summarizing):
            output = self.strategy.forward(batch, self._seed(step, planned))
        self.statistics.end_pass()
        return output

    def _seed(self, step: int, planned: PlannedPass) -> PassInfo:
        seed, device = self.feed.seed, self.feed.device
        if not self.keys_dropout:
            seed_pass(seed, step, planned.index)
            return PassInfo(device)
        # A draw for the whole pass, such as LayerDrop's, comes out the same in all of the step's.
        seed_everything(seed, "step", step)
        return PassInfo(device, scrambled(derive(seed, "step", step, "rows"), planned.places))

    def _shrink_passes(self, planned: PlannedPass) -> None:
        lengths = self.feed.examples.lengths(planned.draw.rows)
        tokens = pass_tokens(lengths, packed=self.feed.sharing.packed)
        problem = out_of_memory_in(tokens)
        if not self.strategy.discard_gradients():
            raise PassTooLargeError(problem, max(1, tokens // 2))
        self.feed.own_limit = tokens * 3 // 4
        self.emit(Notice(f"{problem} It goes on with smaller passes, which give the same model."))


def out_of_memory_in(tokens: int) -> str:
    return f"Worker {group.rank()} ran out of memory in a pass of {tokens:,} tokens."


def in_order(shares: Iterable[Mapping[int, Value]]) -> list[Value]:
    """Merge the workers' results in index order, so that sums round alike on any worker count."""
    merged = {index: value for share in shares for index, value in share.items()}
    return [merged[index] for index in sorted(merged)]


def add_up(counted: Sequence[Counted]) -> tuple[float, dict[str, float]]:
    """Sum the passes' (target count, terms) pairs. Returns the total and each term's mean."""
    count = sum(count or 0.0 for count, _ in counted)
    names = dict.fromkeys(name for _, terms in counted for name in terms)
    sums = {name: sum(terms.get(name, 0.0) for _, terms in counted) for name in names}
    return count, {name: total / (count or 1.0) for name, total in sums.items()}
