"""Keep BatchNorm's running statistics as one process would, which ran the micro-batches in order.

Every pass starts from the statistics that the step began with, and notes how it moved them. At the
end of the step the workers exchange these moves, and each applies them in the micro-batches' order.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.workers import group

_Calls = list[int]
"""For each layer, how often a pass ran it in training mode."""


def tracking_layers(model: nn.Module) -> list[Any]:
    """BatchNorm, and InstanceNorm with `track_running_stats`."""
    return [
        layer
        for layer in model.modules()
        if getattr(layer, "track_running_stats", False)
        and getattr(layer, "running_mean", None) is not None
    ]


class RunningStatistics:
    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._calls: _Calls = [0] * len(layers)
        self._moves: dict[int, tuple[_Calls, Tensor, Tensor]] = {}
        self._start: tuple[Tensor, Tensor] | None = None

    def count_call(self, number: int, layer: nn.Module, *_hook_arguments: object) -> None:
        self._calls[number] += layer.training

    def before_pass(self) -> None:
        if self._start is None:
            self._start = self._read()
        self._write(*self._start)
        self._calls = [0] * len(self._layers)

    def after_forward(self, index: int) -> None:
        """Not after the backward pass, in which gradient checkpointing runs layers again."""
        assert self._start is not None
        values, batches = self._read()
        self._moves[index] = [*self._calls], values - self._start[0], batches - self._start[1]

    def end_step(self) -> None:
        """All workers call this together."""
        start, batches = self._start or self._read()
        own = {index: calls for index, (calls, _, _) in self._moves.items()}
        calls = {index: each for share in group.gather(own) for index, each in share.items()}
        moves, added = (each.new_zeros(len(calls), len(each)) for each in (start, batches))
        for index, (_, move, more) in self._moves.items():
            moves[index], added[index] = move, more
        group.sum_in_place(moves)  # Only one worker has each row, so nothing is rounded.
        group.sum_in_place(added)

        total, seen = torch.zeros_like(start), batches
        sizes = [2 * layer.running_mean.numel() for layer in self._layers]
        for index, (move, more) in enumerate(zip(moves, added, strict=True)):
            parts = zip(self._layers, total.split(sizes), move.split(sizes), strict=True)
            for number, (layer, so_far, step) in enumerate(parts):
                if layer.momentum is not None:
                    so_far.mul_((1 - layer.momentum) ** calls[index][number]).add_(step)
                else:  # The plain mean of all batches.
                    weighted = so_far * seen[number] + step * (batches[number] + more[number])
                    so_far.copy_(weighted / (seen[number] + more[number]).clamp(min=1))
            seen = seen + more
        self._write(start + total, seen)
        self._moves, self._start = {}, None

    def _buffers(self) -> list[Tensor]:
        return [each for n in self._layers for each in (n.running_mean.data, n.running_var.data)]

    def _read(self) -> tuple[Tensor, Tensor]:
        batches = torch.stack([layer.num_batches_tracked for layer in self._layers])
        return torch.cat(self._buffers()).float(), batches

    def _write(self, values: Tensor, batches: Tensor) -> None:
        buffers = self._buffers()
        torch.split_with_sizes_copy(values.to(buffers[0].dtype), [*map(len, buffers)], out=buffers)
        for layer, count in zip(self._layers, batches, strict=True):
            layer.num_batches_tracked.copy_(count)


@contextmanager
def running_statistics(model: nn.Module) -> Iterator[RunningStatistics | None]:
    """None if the model keeps none."""
    layers = tracking_layers(model)
    statistics = RunningStatistics(layers)
    with ExitStack() as undo:
        for number, layer in enumerate(layers):
            hook = torch.compiler.disable(partial(statistics.count_call, number))
            undo.enter_context(layer.register_forward_hook(hook))
        yield statistics if layers else None
