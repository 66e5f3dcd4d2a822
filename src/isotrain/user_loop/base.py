"""The interface that `current_worker()` returns, and the metrics that it accepts."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrain.data.indexed import IndexedRows
from isotrain.errors import InputError
from isotrain.user_loop.shards import shard, stacked

Location = str | os.PathLike[str]


class CurrentWorker(ABC):
    rank: int
    world_size: int
    device: torch.device

    @abstractmethod
    def report(self, metrics: Mapping[str, Any], checkpoint: Location | None = None) -> None:
        """Record rank 0's `metrics`. Every worker must call this together.

        `checkpoint` is a local folder. The files of all workers that give one are merged and
        stored, and the folder may be deleted as soon as this returns.
        """

    @abstractmethod
    def latest_checkpoint(self) -> Path | None:
        """The newest checkpoint as a read-only local folder, or None. The history resumes there."""

    @abstractmethod
    def dataset(self, name: str) -> IndexedRows:
        """All the rows of the dataset that was passed as `datasets={name: ...}`, in order."""

    def batches(self, name: str, batch_size: int) -> Iterator[Any]:
        """One pass over this worker's share of a dataset, as dicts of tensors on its device.

        Each row goes to exactly one worker, and all workers get the same number of batches.
        """
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"batch_size can't be {batch_size!r}: give a whole number above 0.")
        rows = self.dataset(name)
        return (
            # An empty batch takes its columns from the first row.
            stacked([rows[row] for row in batch or [0]], self.device, name, keep=len(batch))
            for batch in shard(len(rows), batch_size, self.rank, self.world_size)
        )


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Convert tensors and arrays to numbers and lists, so that JSON can hold them."""
    if not isinstance(metrics, Mapping):
        raise InputError(
            f"report takes a dict such as {{'loss': 0.5}}, not a {type(metrics).__name__}."
        )
    return {str(name): _plain(value, str(name)) for name, value in metrics.items()}


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _plain(value.item() if np.prod(value.shape) == 1 else value.tolist(), name)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(
        f"The metric {name!r} holds a {type(value).__name__}. Report numbers, text and tensors, "
        "or lists and dicts of them."
    )


def describe_report(metrics: Mapping[str, Any]) -> str:
    shown = (f"{k} {v:.6g}" if isinstance(v, float) else f"{k} {v}" for k, v in metrics.items())
    return f"Reported: {', '.join(shown) or 'no metrics'}"
