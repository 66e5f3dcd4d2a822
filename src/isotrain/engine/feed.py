"""Turn planned rows into one worker's batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from isotrain.engine.order import Indices
from isotrain.engine.plan import Budget, cut, share_out
from isotrain.strategies import group
from isotrain.strategies.base import Batch


class Examples(Protocol):
    """Rows whose size and number of targets are known without loading them."""

    def __len__(self) -> int: ...

    def lengths(self, rows: Indices) -> Indices: ...

    def weights(self, rows: Indices) -> NDArray[np.float64]:
        """What each row adds to the loss's denominator: its targets, or its class's weight."""

    def read(self, rows: Indices) -> Any: ...


@dataclass(frozen=True)
class Round:
    """One forward pass on this worker."""

    batch: Batch
    micro_batch: int | None
    """None for a filler, which counts for nothing and only keeps workers in step."""
    last: bool


@dataclass(frozen=True)
class Feed:
    examples: Examples
    collate: Callable[[Any], Batch]
    budget: Budget
    device: torch.device

    def rounds(self, rows: Indices, *, lockstep: bool) -> Iterator[Round]:
        """This worker's part of `rows`."""
        micro_batches = cut(rows, self.examples.lengths(rows), self.budget)
        shares = share_out(micro_batches, group.world_size())
        mine = shares[group.rank()]
        count = max(map(len, shares)) if lockstep else len(mine)
        for position in range(count):
            last = position == count - 1
            if position < len(mine):
                yield Round(self.batch(mine[position].rows), mine[position].index, last)
            else:
                yield Round(self.batch(micro_batches[-1].rows[-1:]), None, last)

    def batch(self, rows: Indices) -> Batch:
        batch = self.collate(self.examples.read(rows))
        if self.device.type == "cpu":
            return batch
        # Only a copy from pinned memory lets the host run ahead.
        return {k: v.pin_memory().to(self.device, non_blocking=True) for k, v in batch.items()}
