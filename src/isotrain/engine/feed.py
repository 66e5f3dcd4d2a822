"""Turn planned rows into one worker's batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from isotrain.engine.order import Indices, RowOrder
from isotrain.engine.plan import Budget, cut, join, share_out
from isotrain.strategies.base import Batch
from isotrain.workers import group


class Examples(Protocol):
    """Rows whose size and number of targets are known without loading them."""

    def __len__(self) -> int: ...

    def lengths(self, rows: Indices) -> Indices: ...

    def weights(self, rows: Indices) -> NDArray[np.float64]:
        """What each row adds to the loss's denominator: its targets, or its class's weight.

        Where the loss itself counts (see `Counted`), this is only a guess that sets the scale.
        """

    def read(self, rows: Indices) -> Any: ...


@dataclass(frozen=True)
class Round:
    """One forward pass on this worker."""

    batch: Batch
    micro_batch: int | None
    """None for a filler, which counts for nothing and only keeps workers in step."""
    last: bool
    parts: Sequence[tuple[int, int]] = ()
    """The index and the row count of each micro-batch in `batch`: one, unless they are joined."""


@dataclass(frozen=True)
class Turn:
    """A round before its rows are read. A filler has the rows of the shortest micro-batch."""

    rows: Indices
    micro_batch: int | None
    last: bool


@dataclass(frozen=True)
class Feed:
    examples: Examples
    collate: Callable[[Any], Batch]
    budget: Budget
    device: torch.device
    packed: bool = field(default=False, kw_only=True)
    """Whether the model skips padding, and draws each micro-batch's dropout by itself."""
    joins: bool = field(default=False, kw_only=True)
    """Whether a packed model gets as many micro-batches in a pass as the budget holds."""
    counted_by_loss: ClassVar[bool] = False
    """Whether the loss comes with a `Counted`, which overrules the examples' weights."""

    def rounds(self, rows: Indices, *, lockstep: bool) -> Iterator[Round]:
        """This worker's part of `rows`."""
        for turn in self.turns(rows, lockstep=lockstep):
            needed = turn.rows[-1:] if turn.micro_batch is None else turn.rows
            parts = [(turn.micro_batch or 0, len(needed))]
            yield Round(self.batch(needed), turn.micro_batch, turn.last, parts)

    def rounds_of_step(self, order: RowOrder, step: int, *, lockstep: bool) -> Iterator[Round]:
        """Steps are asked for in order, so a feed may read ahead."""
        rows = order.rows_of(step)
        return self._joined_rounds(rows) if self.joins else self.rounds(rows, lockstep=lockstep)

    def _joined_rounds(self, rows: Indices) -> Iterator[Round]:
        micro_batches = cut(rows, self.examples.lengths(rows), self.budget)
        mine = share_out(micro_batches, group.world_size(), packed=True)[group.rank()]
        passes = join(mine, self.budget.tokens)
        for members in passes:
            batch = self.batch(np.concatenate([member.rows for member in members]))
            parts = [(member.index, len(member.rows)) for member in members]
            yield Round(batch, members[0].index, members is passes[-1], parts)

    def turns(self, rows: Indices, *, lockstep: bool) -> Iterator[Turn]:
        micro_batches = cut(rows, self.examples.lengths(rows), self.budget)
        shares = share_out(micro_batches, group.world_size(), packed=self.packed)
        mine = shares[group.rank()]
        count = max(map(len, shares)) if lockstep else len(mine)
        for position in range(count):
            last = position == count - 1
            if position < len(mine):
                yield Turn(mine[position].rows, mine[position].index, last)
            else:
                yield Turn(micro_batches[-1].rows, None, last)

    def close(self) -> None:
        """End whatever reads ahead."""

    def batch(self, rows: Indices) -> Batch:
        batch = self.collate(self.examples.read(rows))
        if self.device.type == "cpu":
            return batch
        # Only a copy from pinned memory lets the host run ahead.
        return {k: v.pin_memory().to(self.device, non_blocking=True) for k, v in batch.items()}
