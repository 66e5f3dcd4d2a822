"""Batches of a user's dataset, read in the worker or ahead of it by loader processes."""

import itertools
import signal
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from isotrain.engine.feed import Feed, Round
from isotrain.engine.order import Indices, RowOrder
from isotrain.engine.seeds import seed_everything
from isotrain.errors import IsotrainError
from isotrain.strategies.base import Batch
from isotrain.workloads.custom.dataset import LoaderView, SeededRows

Request = tuple[Indices, int]
"""The rows of a micro-batch, and the epoch."""

USER_BATCH = "batch"


class Reader:
    """Serves requests in order. Loader processes start at the first, and are kept until `close`."""

    def __init__(self, rows: SeededRows, processes: int) -> None:
        self._rows, self._processes = rows, processes
        self._requests = _Requests()
        self._loader: DataLoader[Any] | None = None
        self._batches: Iterator[Any] | None = None
        self.next_step: int | None = None

    def begin(self, requests: Iterable[Request]) -> None:
        self.next_step = None
        if not self._processes:
            self._batches = itertools.starmap(self._rows.read, requests)
            return
        self._requests.pending = iter(requests)
        if self._loader is None:
            self._loader = DataLoader(
                LoaderView(self._rows),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._requests,
                num_workers=self._processes,
                collate_fn=_unchanged,
                worker_init_fn=_leave_interrupts_to_the_driver,
                generator=torch.Generator(),
                persistent_workers=True,
            )
        self._batches = iter(self._loader)

    def take(self) -> Any:
        assert self._batches is not None
        batch = next(self._batches)
        if isinstance(batch, IsotrainError):
            raise batch
        return batch

    def close(self) -> None:
        # torch ends the processes when it loses the last reference to them.
        self._batches = self._loader = None
        self._requests.pending = iter(())


@dataclass(frozen=True)
class OwnFeed(Feed):
    """Fillers are whole micro-batches, since a layer such as BatchNorm can't take a lone row."""

    examples: SeededRows
    reader: Reader
    total_steps: int
    counted_by_loss: ClassVar[bool] = True

    def rounds_of_step(self, order: RowOrder, step: int, *, lockstep: bool) -> Iterator[Round]:
        turns = list(self.turns(order.rows_of(step), lockstep=lockstep))
        if self.reader.next_step != step:
            self.reader.begin(
                (turn.rows, order.epoch(later))
                for later in range(step, self.total_steps + 1)
                for turn in self.turns(order.rows_of(later), lockstep=lockstep)
            )
        self.reader.next_step = step + 1
        for turn in turns:
            yield Round(self._wrapped(self.reader.take()), turn.micro_batch, turn.last)

    def rounds(self, rows: Indices, *, lockstep: bool) -> Iterator[Round]:
        """For evaluation, where a model that samples must also draw alike on every layout."""
        turns = list(self.turns(rows, lockstep=lockstep))
        self.reader.begin((turn.rows, 0) for turn in turns)
        for turn in turns:
            batch = self._wrapped(self.reader.take())
            seed_everything(self.examples.seed, "evaluation", int(turn.rows[0]))
            yield Round(batch, turn.micro_batch, turn.last)

    def batch(self, rows: Indices) -> Batch:
        return self._wrapped(self.examples.read(rows))

    def close(self) -> None:
        self.reader.close()

    def _wrapped(self, batch: Any) -> Batch:
        # The engine learns the device from a tensor at the top of the batch.
        marker = torch.empty(0, device=self.device)
        if self.device.type != "cpu":
            batch = moved(batch, self.device)
        return {"device": marker, USER_BATCH: batch}


def moved(value: Any, device: torch.device) -> Any:
    """`value` with every tensor in it on `device`, and its containers of the same types."""
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=True)
    if callable(getattr(value, "to", None)):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [moved(item, device) for item in value]
        kind: Any = type(value)
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    return value


class _Requests:
    """A loader's sampler can't be replaced, so this one is refilled."""

    pending: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.pending


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_interrupts_to_the_driver(_loader: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
