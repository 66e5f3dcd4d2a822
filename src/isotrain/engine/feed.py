"""Read and collate the rows of one worker's passes, for training or for evaluation."""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sized
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isotrain.engine.order import Draw, Indices, RowOrder, Stream
from isotrain.engine.plan import (
    Budget,
    PlannedPass,
    Sharing,
    plan_step,
    split_pass,
    with_summarizing,
)
from isotrain.engine.prefetch import Prefetcher
from isotrain.engine.seeds import seed_everything
from isotrain.system import progress
from isotrain.workers import group

_EVALUATION_WINDOW = 2048
_STEPS_AHEAD = 16


class Examples(Protocol):
    """A dataset whose rows can be read in any order.

    If it also has a `fetch_ahead(rows)` that is not None, that is told of rows before their step.
    """

    @property
    def name(self) -> str:
        """The split, such as "train_data". It is part of the seeds for reading rows."""

    def __len__(self) -> int: ...

    def lengths(self, rows: Indices) -> Indices:
        """Each row's cost in a forward pass, such as its number of tokens."""

    def target_counts(self, rows: Indices) -> NDArray[np.float64] | None:
        """What each row adds to the loss's denominator, or None if only the loss can tell."""

    def read(self, draw: Draw) -> list[Any]: ...

    def collate(self, items: list[Any], draw: Draw) -> Any:
        """Make a batch. This may use the global random generators, which the feed has seeded."""


def in_windows(examples: Sized, size: int | None = None) -> Stream:
    """The stream for evaluation, whose steps are consecutive windows of rows."""
    return RowOrder(len(examples), size or _EVALUATION_WINDOW, seed=0, shuffle=False)


def read_batch(examples: Examples, seed: int, draw: Draw) -> Any:
    items = examples.read(draw)
    # A row is in only one micro-batch of an epoch, so the first row identifies the micro-batch.
    seed_everything(seed, examples.name, "collate", int(draw.epochs[0]), int(draw.rows[0]))
    return examples.collate(items, draw)


@dataclass
class Feed:
    examples: Examples
    stream: Stream
    seed: int
    budget: Budget
    device: torch.device
    sharing: Sharing = field(default_factory=Sharing)
    loader_processes: int = 0
    """The number of processes that read batches ahead. With 0, the worker reads them itself."""
    last_step: int | None = None
    """Where reading ahead ends. The default is the end of the first epoch."""
    own_limit: int | None = None
    """If this worker has run out of memory, the tokens to which it alone splits its passes."""

    def __post_init__(self) -> None:
        self._read = partial(read_batch, self.examples, self.seed)
        self._prefetcher = Prefetcher(self._read, self.loader_processes)
        self._next_step: int | None = None
        self._announced = range(0)
        self.on_pass: Callable[[PlannedPass], None] = lambda planned: None
        """Called before each pass's rows are read."""

    def plan(self, step: int) -> list[PlannedPass]:
        """This worker's passes in `step`."""
        draw = self.stream.draw(step)
        lengths = self.examples.lengths(draw.rows)
        own = plan_step(draw, lengths, self.budget, group.world_size(), self.sharing)[group.rank()]
        if (limit := self.own_limit) is not None:
            packed = self.sharing.packed
            own = [part for each in own for part in split_pass(each, lengths, limit, packed=packed)]
        return with_summarizing(own, self.sharing)

    def passes(self, step: int) -> Iterator[tuple[PlannedPass, Any]]:
        """Each of this worker's passes in `step`, with its batch on the device."""
        if self.loader_processes and step != self._next_step:
            steps = self._steps_from(step)
            self._prefetcher.start(each.draw for later in steps for each in self.plan(later))
        if fetch_ahead := getattr(self.examples, "fetch_ahead", None):
            self._announce(step, fetch_ahead)
        self._next_step = None  # If the caller stops early, the next call restarts prefetching.
        for planned in self.plan(step):
            progress.advance()
            self.on_pass(planned)
            batch = self._prefetcher.take() if self.loader_processes else self._read(planned.draw)
            yield planned, batch if self.device.type == "cpu" else to_device(batch, self.device)
        self._next_step = step + 1

    def _steps_from(self, step: int) -> range:
        return range(step, (self.last_step or self.stream.steps_per_epoch) + 1)

    def _announce(self, step: int, fetch_ahead: Callable[[Indices], None]) -> None:
        """Name this worker's rows in this step and the next few, each step once."""
        told = self._announced if step in self._announced else range(0)
        self._announced = self._steps_from(step)[: _STEPS_AHEAD + 1]
        for later in self._announced:
            if later not in told and (passes := self.plan(later)):
                fetch_ahead(np.concatenate([each.draw.rows for each in passes]))

    def for_evaluation(self, examples: Examples, window: int | None = None) -> Self:
        """A feed that gives `examples` in their stored order."""
        # Its window's rows are so many that those of like length share a pass, with no padding.
        windows = in_windows(examples, window)
        sharing = replace(self.sharing, packed=False, coupled=False)
        return replace(self, examples=examples, stream=windows, sharing=sharing, last_step=None)

    def close(self) -> None:
        self._prefetcher.close()


def to_device(batch: Any, device: torch.device) -> Any:
    """A copy of a batch with its tensors on `device`. Its containers keep their types."""
    # A batch may be of any class. Objects inside it are searched only if they are records,
    # because another kind could be the dataset or the tokenizer.
    return _moved(batch, device, is_record=hasattr(batch, "__dict__"))


def _moved(value: Any, device: torch.device, *, is_record: bool = False) -> Any:
    if isinstance(value, Tensor):
        # A copy to the GPU is asynchronous only from pinned memory.
        pinnable = value.is_cpu and value.layout == torch.strided and value.is_contiguous()
        source = value.pin_memory() if pinnable and device.type == "cuda" else value
        return source.to(device, non_blocking=True)
    if callable(getattr(type(value), "to", None)):
        result = value.to(device)
        return value if result is None else result
    if isinstance(value, Mapping):
        mapping = copy(value) if isinstance(value, dict | UserDict) else {}
        for key, item in value.items():
            mapping[key] = _moved(item, device)
        return mapping
    if isinstance(value, list | tuple):
        items = [_moved(item, device) for item in value]
        kind: Any = type(value)
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if is_record or is_dataclass(value) or isinstance(value, SimpleNamespace):
        record: Any = copy(value)
        names = vars(record) if hasattr(record, "__dict__") else [f.name for f in fields(record)]
        for name in list(names):
            # This also sets the fields of a frozen dataclass.
            object.__setattr__(record, name, _moved(getattr(record, name), device))
        return record
    return value
