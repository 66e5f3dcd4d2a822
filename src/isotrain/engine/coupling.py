"""Train on a loss that couples the rows of a step, such as one with in-batch negatives.

A first round of passes, without gradients, gives a small summary of each row. The workers gather
the summaries, and each computes the whole step's loss and its gradient with respect to them. A
second round, with the same dropout masks, carries that gradient back into the weights. This is
GradCache (Gao, Zhang, Han and Callan, 2021).
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from isotrain.engine.feed import Feed, to_device
from isotrain.engine.order import Indices
from isotrain.engine.plan import PlannedPass
from isotrain.engine.seeds import generators_restored, seed_everything
from isotrain.errors import InputError
from isotrain.strategies.objective import CoupledLoss, Coupling, LossOutput
from isotrain.system.memory import out_of_memory_explained
from isotrain.workers import group

_Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
_ADVICE = "The loss needs a summary of every row of a step at once. Lower --global-batch-size."
_REPEAT_TOLERANCE = 0.05
"""Relative. bf16's rounding stays below it."""


class CoupledStep:
    """One step's coupled loss, on one worker."""

    result: CoupledLoss

    def __init__(self, coupling: Coupling, feed: Feed, step: int, divisor: float) -> None:
        self._coupling, self._divisor, self._device = coupling, divisor, feed.device
        self._rows, self._seed = len(feed.stream.draw(step).rows), (feed.seed, "step", step)
        self.own: dict[int, tuple[Indices, LossOutput]] = {}
        self._summaries: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self.solved = False

    def add(self, planned: PlannedPass, output: LossOutput) -> None:
        """Keep a pass's summaries, unless it has run already."""
        if planned.index is not None and not self.solved:
            self.own.setdefault(planned.index, (planned.places, output))

    def solve(self) -> None:
        """Every worker must get here once in a step, before its first backward pass."""
        if self.solved:
            return
        # Not the error that the step would answer with smaller passes: workers are communicating.
        with out_of_memory_explained(_ADVICE):
            own = [*self.own.values()]
            self._summaries, count = gather_summaries(own, self._rows, self._device)
            inputs = {
                name: summary.requires_grad_()
                for name, summary in self._summaries.items()
                if summary.is_floating_point()
            }
            with generators_restored():
                seed_everything(*self._seed, "coupled")  # All workers must compute the same loss.
                result = self._coupling.loss(self._summaries)
            # The update divides by this, if only the loss can count the targets.
            (result.mean * (count / self._divisor or 1.0)).backward(inputs=[*inputs.values()])
        self._gradients = {name: s.grad for name, s in inputs.items() if s.grad is not None}
        self.result, self.solved = result._replace(mean=result.mean.detach()), True
        self.own.clear()

    def carried_back(self, planned: PlannedPass, output: LossOutput) -> tuple[Tensor, LossOutput]:
        """Return a zero whose gradient is this pass's part, and `output` with its rows' losses."""
        self.add(planned, output)
        self.solve()
        places = to_device(torch.from_numpy(planned.places), self._device)
        if self._coupling.checks_repeats and planned.index is not None:
            self._require_repeated(output.summaries, places)
        total = torch.zeros((), device=self._device)
        for name, gradient in self._gradients.items():
            total = total + (output.summaries[name] * gradient.index_select(0, places)).sum()
        if (row_losses := self.result.row_losses) is not None:
            output = output._replace(row_losses=row_losses.index_select(0, places))
        return total - total.detach(), output

    @torch.no_grad()
    def _require_repeated(self, summaries: Mapping[str, Tensor], places: Tensor) -> None:
        for name, gathered in self._summaries.items():
            first, second = gathered.index_select(0, places).float(), summaries[name].float()
            if (first - second).norm() > _REPEAT_TOLERANCE * first.norm():
                raise InputError(
                    f"With coupled_loss, a micro-batch is read and run twice, and {name!r} was "
                    "different the second time. Draw only from the global random generators, and "
                    "keep no state that the forward pass changes."
                )


def gather_summaries(
    own: Sequence[tuple[Indices, LossOutput]], rows: int, device: torch.device
) -> tuple[dict[str, Tensor], float]:
    """All workers call this. Returns every row's summaries in order, and the count of targets."""
    described = [(_layout(output.summaries), output.target_count or 0.0) for _, output in own]
    layouts, counts = zip(
        *(each for share in group.gather(described) for each in share), strict=True
    )
    gathered = {}
    for name, (shape, dtype) in sorted(_common(layouts).items()):
        # Each row is filled in by one worker, so the sum rounds nothing.
        wide = torch.float32 if dtype.is_floating_point else torch.int64
        whole = torch.zeros(rows, *shape, dtype=wide, device=device)
        for places, output in own:
            if (length := len(output.summaries[name])) != len(places):
                raise InputError(
                    f"{name!r} has {length} entries for a micro-batch of {len(places)} rows. Make "
                    "the rows its first axis."
                )
            index = to_device(torch.from_numpy(places), device)
            whole.index_add_(0, index, output.summaries[name].detach().to(device, wide))
        gathered[name] = group.sum_in_place(whole).to(wide if dtype.is_floating_point else dtype)
    return gathered, sum(sorted(counts))


def _layout(summaries: Mapping[str, Tensor]) -> _Layout:
    return {name: (tuple(each.shape[1:]), each.dtype) for name, each in summaries.items()}


def _common(layouts: Iterable[_Layout]) -> _Layout:
    first, *others = layouts
    for other in others:
        if names := [n for n in sorted({*first, *other}) if first.get(n) != other.get(n)]:
            raise InputError(
                f"A row of {names[0]!r} is {first.get(names[0], 'absent')} in one micro-batch and "
                f"{other.get(names[0], 'absent')} in another. Pool it or pad it to one shape."
            )
    return first
