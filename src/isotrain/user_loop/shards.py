"""One worker's share of a dataset, as batches of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from isotrain.errors import InputError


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
