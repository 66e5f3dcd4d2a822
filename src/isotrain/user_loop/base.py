"""What `current_worker()` returns: its interface, the metrics it takes and the batches it gives."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrain.data.indexed import IndexedRows
from isotrain.errors import InputError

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


def shard(rows: int, batch_size: int, rank: int, workers: int) -> Iterator[range]:
    """The rows of each of a worker's batches. Every worker gets the same number of batches.

    A last batch that would be empty takes a row from the one before, if that has one to spare.
    """
    own = range(rank, rows, workers)
    batches = -(-rows // (batch_size * workers))
    starts = [number * batch_size for number in range(batches)]
    if batches > 1 and batch_size > 1 and starts[-1] == len(own):
        starts[-1] -= 1
    for start, stop in zip(starts, [*starts[1:], len(own)], strict=False):
        yield own[start:stop]


def stacked(values: Sequence[Any], device: torch.device, place: str, keep: int) -> Any:
    """The first `keep` of `values`, with numbers stacked into tensors and the rest in lists."""
    first = values[0]
    if isinstance(first, Mapping):
        return {
            key: stacked([value.get(key) for value in values], device, f"{place}[{key!r}]", keep)
            for key in dict.fromkeys(key for value in values for key in value)
        }
    if isinstance(first, tuple):
        return tuple(
            stacked(column, device, f"{place}[{number}]", keep)
            for number, column in enumerate(zip(*values, strict=True))
        )
    if not any(map(_is_numeric, values)):
        return list(values[:keep])
    try:
        if isinstance(first, torch.Tensor):
            batch = torch.stack(list(values))
        elif isinstance(first, np.ndarray | np.generic):
            batch = torch.from_numpy(np.stack(values))
        else:
            batch = torch.tensor(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{place} can't be stacked into a tensor: {error}. Give every row a value of one "
            "shape, or read dataset(name) and collate the rows yourself."
        ) from None
    return batch[:keep].to(device)


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, int | float | complex | torch.Tensor)
