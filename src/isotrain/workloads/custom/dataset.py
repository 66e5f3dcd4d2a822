"""Rows of a user's dataset, read with generators seeded by what is read and not by the reader."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from isotrain.engine.order import Indices
from isotrain.engine.seeds import seed_everything
from isotrain.errors import IsotrainError
from isotrain.system.failures import as_failure, error_context


@dataclass(frozen=True)
class SeededRows:
    """The engine's `Examples`. Evaluation has only an epoch 0, so its draws never change."""

    dataset: Any
    name: str
    """The option that it was given as."""
    seed: int
    collate: Callable[[list[Any]], Any]
    row_lengths: Indices | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def lengths(self, rows: Indices) -> Indices:
        return np.ones_like(rows) if self.row_lengths is None else self.row_lengths[rows]

    def weights(self, rows: Indices) -> NDArray[np.float64]:
        return np.ones(len(rows))

    def row(self, row: int, epoch: int = 0) -> Any:
        seed_everything(self.seed, self.name, epoch, row)
        with error_context(f"Reading row {row} of {self.name}"):
            return self.dataset[row]

    def read(self, rows: Indices, epoch: int = 0) -> Any:
        """The rows, collated."""
        items = [self.row(row, epoch) for row in rows.tolist()]
        # A row is in one micro-batch an epoch, so it names that micro-batch.
        seed_everything(self.seed, self.name, "collate", epoch, int(rows[0]))
        with error_context(f"Collating rows {_listed(rows)} of {self.name}"):
            return self.collate(items)


class LoaderView:
    """What a loader process reads from. A failure comes back as a value, traceback included."""

    def __init__(self, rows: SeededRows) -> None:
        self._rows = rows

    def __getitem__(self, request: tuple[Indices, int]) -> Any:
        try:
            return self._rows.read(*request)
        except IsotrainError as failure:
            return as_failure(failure, self._rows.name)

    def __reduce__(self) -> tuple[Any, ...]:
        # Where loaders are spawned, plain pickle would refuse a lambda or a notebook's class.
        return _unpickled_view, (cloudpickle.dumps(self._rows),)


def _unpickled_view(payload: bytes) -> LoaderView:
    return LoaderView(pickle.loads(payload))


def _listed(rows: Indices) -> str:
    return ", ".join(map(str, rows[:8].tolist())) + " and more" * (len(rows) > 8)
