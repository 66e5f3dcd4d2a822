"""Keep BatchNorm's running statistics as one process would, which ran the micro-batches in order.

Every pass starts from the statistics that the step began with, and notes how it moved them. At the
end of the step the workers exchange these moves, and each applies them in the micro-batches' order.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.engine.feed import to_device
from isotrain.workers import group

_State = tuple[Tensor, Tensor]
"""All layers' means and variances end to end, and each layer's count of batches."""


def tracking_layers(model: nn.Module) -> list[Any]:
    """BatchNorm, and InstanceNorm that tracks statistics. SyncBatchNorm has its own exchange."""
    return [
        layer
        for layer in model.modules()
        if getattr(layer, "track_running_stats", False)
        and getattr(layer, "running_mean", None) is not None
        and not isinstance(layer, nn.SyncBatchNorm)
    ]


def gains_beside_statistics(model: nn.Module) -> set[nn.Parameter]:
    """These must be held in fp32, because BatchNorm wants them in the type of its statistics."""
    return {parameter for layer in tracking_layers(model) for parameter in layer.parameters()}


class RunningStatistics:
    """It does nothing until `watch` has found layers that keep some."""

    def __init__(self) -> None:
        self._layers: list[Any] = []
        self._start: _State | None = None
        self._running: int | None = None
        self._moves: dict[int, _State] = {}

    def watch(self, models: Iterable[nn.Module]) -> None:
        self._layers = tracking_layers(nn.ModuleList(models))

    def begin_pass(self, index: int | None) -> None:
        """What a filler does, whose `index` is None, is forgotten."""
        if self._layers:
            self.end_pass()
            self._start = self._start or self._read()
            self._write(*self._start)
            self._running = index

    def end_pass(self) -> None:
        """Call it before the backward pass, to leave out the layers that are recomputed there."""
        if self._start and self._running is not None:
            values, batches = self._read()
            self._moves[self._running] = values - self._start[0], batches - self._start[1]
        self._running = None

    def end_step(self) -> None:
        """All workers call this together."""
        if not self._layers:
            return
        self.end_pass()
        start, batches = self._start or self._read()
        count = 1 + max(group.gather(max(self._moves, default=-1)))
        moves, added = (each.new_zeros(count, len(each)) for each in (start, batches))
        for index, (move, more) in self._moves.items():
            moves[index], added[index] = move, more
        group.sum_in_place(moves)  # Only one worker has each row, so nothing is rounded.
        group.sum_in_place(added)
        self._write(start + self._in_order(moves, added, batches), batches + added.sum(0))
        self._moves, self._start = {}, None

    def _in_order(self, moves: Tensor, added: Tensor, batches: Tensor) -> Tensor:
        """The whole step's move. A later pass makes earlier ones fade, as the momentum says."""
        sizes = torch.tensor([2 * len(layer.running_mean) for layer in self._layers])
        momenta = torch.tensor(
            [torch.nan if n.momentum is None else n.momentum for n in self._layers]
        )
        layer_of = torch.repeat_interleave(sizes)
        layer_of, momenta = to_device((layer_of, momenta[layer_of]), moves.device)
        total, before = moves.new_zeros(len(layer_of)), batches[layer_of]
        seen = before
        for move, more in zip(moves, added[:, layer_of], strict=True):
            calls = torch.maximum(more, move != 0)  # InstanceNorm doesn't count its batches.
            faded = total * (1 - momenta) ** calls + move
            # Without a momentum, the statistics are the plain mean of all batches.
            averaged = (total * seen + move * (before + more)) / (seen + more).clamp(min=1)
            total, seen = torch.where(momenta.isnan(), averaged, faded), seen + more
        return total

    def _buffers(self) -> list[Tensor]:
        return [each.data for n in self._layers for each in (n.running_mean, n.running_var)]

    def _read(self) -> _State:
        batches = torch.stack([layer.num_batches_tracked for layer in self._layers])
        return torch.cat(self._buffers()).float(), batches

    def _write(self, values: Tensor, batches: Tensor) -> None:
        buffers = self._buffers()
        for buffer, part in zip(buffers, values.split([*map(len, buffers)]), strict=True):
            buffer.copy_(part)
        for layer, count in zip(self._layers, batches, strict=True):
            layer.num_batches_tracked.copy_(count)
