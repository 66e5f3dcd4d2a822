"""Find the latest valid checkpoint and load it, on all workers together."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.engine.saving import persistent_buffers
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.runs.branching import open_origin
from isotrain.runs.checkpoints import Checkpoint, Checkpoints, DamagedCheckpointError
from isotrain.runs.record import Origin
from isotrain.runs.slices import Range, SliceReader, read_headers
from isotrain.runs.state import WEIGHT
from isotrain.runs.storage import Folder
from isotrain.strategies.base import Strategy
from isotrain.strategies.optimizer import full_shape, trainable_parameters
from isotrain.system import progress
from isotrain.workers import group

Value = TypeVar("Value")


def restore_latest(
    strategy: Strategy, checkpoints: Checkpoints, emit: Listener
) -> Checkpoint | None:
    """Load the newest undamaged checkpoint, if there is one. All workers call this together."""
    for step in reversed(group.on_first_worker(checkpoints.steps)):
        try:
            checkpoint = group.on_first_worker(partial(checkpoints.open, step))
            restore(strategy, checkpoint)
        except DamagedCheckpointError as error:
            checkpoints.damaged_steps.add(step)
            emit(Notice(f"{error} Looking for an earlier checkpoint."))
        else:
            return checkpoint
    return None


def restore_origin(strategy: Strategy, origin: Origin, folder: Folder) -> None:
    """Load the checkpoint that a branch starts from. All workers call this together."""
    restore(strategy, group.on_first_worker(partial(open_origin, origin, folder)))


def restore(strategy: Strategy, checkpoint: Checkpoint) -> None:
    """Load `checkpoint`. If it is damaged, every worker raises and `strategy` is left as it was."""
    model, rank, workers = strategy.objective.model, group.rank(), group.world_size()
    headers = _on_every_worker(lambda: read_headers(checkpoint, rank, workers))
    reader = SliceReader(checkpoint, chain.from_iterable(headers))
    _require_fit(reader, model)
    share = _Share(strategy, reader)
    _on_every_worker(share.load)
    buffers = group.on_first_worker(lambda: share.buffers)
    strategy.restore(share)
    _fill_buffers(model, buffers)


def open_weights(checkpoint: Checkpoint, model: nn.Module) -> SliceReader:
    """In one process, load the buffers of `model` and return a reader for its weights."""
    reader = SliceReader(checkpoint)
    _require_fit(reader, model)
    _fill_buffers(model, _read_buffers(reader, model))
    return reader


class _Share:
    """The ranges that this worker would save, all read and checked before any is used.

    They take as much memory as the copy for a save does, and are freed as they are used.
    """

    def __init__(self, strategy: Strategy, reader: SliceReader) -> None:
        self.optimizer_steps, self.parts = reader.optimizer_steps, reader.parts
        self._reader, self._model = reader, strategy.objective.model
        self._weights = {s.name: s for s in strategy.state().slices if s.part == WEIGHT}
        self._values: dict[Range, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self._lengths: list[dict[str, int]] = []
        if strategy.replicates_state and group.world_size() > 1:
            self._lengths = group.gather({n: len(s.values) for n, s in self._weights.items()})

    def load(self) -> None:
        """Read this worker's ranges. The first worker also reads the buffers."""
        ranges = [
            self._own(name, part) for name in self._weights for part in {WEIGHT, *self.parts(name)}
        ]
        self._values = dict(zip(ranges, self._reader.read_many(ranges), strict=True))
        if group.rank() == 0:
            self.buffers = _read_buffers(self._reader, self._model)

    def read(self, name: str, part: str, start: int, stop: int) -> Tensor:
        progress.advance()
        if not self._lengths:
            return self._values.pop(Range(name, part, start, stop))
        own, lengths = self._values.pop(self._own(name, part)), [n[name] for n in self._lengths]
        if not any(lengths):
            return own
        padded = own.new_zeros(max(lengths), device=self._weights[name].values.device)
        padded[: len(own)] = own
        pieces = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(pieces, padded)
        return torch.cat([piece[:n] for piece, n in zip(pieces, lengths, strict=True)])[start:stop]

    def _own(self, name: str, part: str) -> Range:
        weights = self._weights[name]
        return Range(name, part, weights.start, weights.start + len(weights.values))


def _on_every_worker(read: Callable[[], Value]) -> list[Value]:
    """Gather the results. If one worker finds damage and another can't read, all stop."""

    def read_or_damage() -> Value | DamagedCheckpointError:
        try:
            return read()
        except DamagedCheckpointError as error:
            # A copy, because a traceback would keep what was read in memory.
            return copy.copy(error)

    results = []
    for outcome in group.on_every_worker(read_or_damage):
        if isinstance(outcome, DamagedCheckpointError):
            raise outcome
        results.append(outcome)
    return results


def _require_fit(saved: SliceReader, model: nn.Module) -> None:
    wanted = {name: full_shape(p) for name, p in trainable_parameters(model).items()}
    for name in sorted((wanted.keys() | saved.shapes.keys()) - persistent_buffers(model).keys()):
        is_empty = 0 in wanted.get(name, ())  # A sharded run saves nothing of such a parameter.
        if wanted.get(name) != saved.shapes.get(name) and not is_empty:
            raise InputError(
                f"{saved.checkpoint.folder} doesn't fit the model: {name} is "
                f"{saved.shapes.get(name, 'absent')} in the checkpoint and "
                f"{wanted.get(name, 'absent')} in the model. Install the versions of transformers "
                "and peft that are listed in the run's run.json."
            )


def _read_buffers(saved: SliceReader, model: nn.Module) -> dict[str, Tensor]:
    sizes = {n: b.numel() for n, b in persistent_buffers(model).items() if n in saved.shapes}
    values = saved.read_many(Range(name, WEIGHT, 0, size) for name, size in sizes.items())
    return dict(zip(sizes, values, strict=True))


def _fill_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, buffer in persistent_buffers(model).items():
        if name in values:
            buffer.copy_(values[name].view(buffer.shape))
