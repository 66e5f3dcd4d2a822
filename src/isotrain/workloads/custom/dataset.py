"""A user's dataset. Each row has its own seed, so augmentation doesn't depend on the worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from isotrain.engine.order import Draw, Indices
from isotrain.engine.seeds import seed_everything
from isotrain.system.failures import error_context
from isotrain.workloads.base import Split


@dataclass(frozen=True)
class DatasetExamples:
    """The engine's `Examples`, over any map-style dataset."""

    dataset: Any
    name: Split
    seed: int
    collate_function: Callable[[list[Any]], Any]
    row_lengths: Indices | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def lengths(self, rows: Indices) -> Indices:
        return np.ones_like(rows) if self.row_lengths is None else self.row_lengths[rows]

    def target_counts(self, rows: Indices) -> None:
        """Return None, because only the user's loss can count the targets."""

    def row(self, row: int, epoch: int = 0) -> Any:
        seed_everything(self.seed, self.name, epoch, row)
        with error_context(f"Reading row {row} of {self.name}"):
            return self.dataset[row]

    def read(self, draw: Draw) -> list[Any]:
        return list(map(self.row, draw.rows.tolist(), draw.epochs.tolist()))

    def collate(self, items: list[Any], draw: Draw) -> Any:
        listed = ", ".join(map(str, draw.rows[:8].tolist())) + " and more" * (len(items) > 8)
        with error_context(f"Collating rows {listed} of {self.name}"):
            return self.collate_function(items)
