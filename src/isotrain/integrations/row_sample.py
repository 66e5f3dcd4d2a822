"""A fingerprint of a user's training rows, which the adapters store with each checkpoint.

It is made of named parts, each of rows that are spread over the whole dataset, and two fingerprints
are compared on the parts that both have. Which rows are read depends only on the dataset.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from isotrain.engine.seeds import derive, scrambled
from isotrain.events import Listener, Notice
from isotrain.integrations.generators import own_generators_restored
from isotrain.integrations.stored_rows import stored_rows
from isotrain.system.progress import advance
from isotrain.workloads.custom.dataset import DatasetExamples
from isotrain.workloads.custom.fingerprints import SAMPLED_ROWS, content_hash, summarize_rows

_COMPUTED_ROWS, _COMPUTED_VALUES = 1024, 4_000_000
_STORED_ROWS, _STORED_VALUES = 256_000, 100_000_000
_READS_PER_PART = 16  # Of stored rows, which keeps the fingerprint small.
_MAX_FLOATS = 2**16  # Of one array.
_MAX_DEPTH = 8
_MAX_PATH = 4096
_ROUNDING = 1e-5
_PATH = re.compile(r"(?:(?:\w+:/|~|\.{0,2})/.*|\S+/\S+\.\w{1,8})")
_UNCHECKED = "A resume can't check that the rows are unchanged."


class Part(TypedDict):
    hash: str
    """Of all but the values of floats, whose last bits depend on the machine and its threads."""
    float_sum: float
    """A sum of those values with random weights."""
    floats: int
    values: int
    """The count of all numbers and characters, which stands for the cost of reading them."""


@dataclass
class RowSample:
    parts: dict[str, Part] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def sample_rows(rows: DatasetExamples) -> RowSample:
    """This seeds the global generators, and leaves the dataset's own as they were."""
    notices = []

    def emit(event: object) -> None:
        assert isinstance(event, Notice)
        notices.append(f"{event.text} {_UNCHECKED}")

    try:
        with own_generators_restored(rows.dataset):
            computed = _computed_parts(rows, emit)
        return RowSample(computed and computed | _stored_parts(rows.dataset), notices)
    except Exception as error:  # Training raises it too, if it ever needs that row.
        cause = repr(error.__cause__ or error)
        return RowSample(notices=[f"Sampling the rows failed with {cause}. {_UNCHECKED}"])


def same_rows(first: dict[str, Part], second: dict[str, Part]) -> bool:
    return all(
        one["hash"] == other["hash"]
        and abs(one["float_sum"] - other["float_sum"]) <= _ROUNDING * math.sqrt(one["floats"])
        for one, other in ((first[name], second[name]) for name in first.keys() & second.keys())
    )


def _computed_parts(rows: DatasetExamples, emit: Listener) -> dict[str, Part]:
    """A few rows of any dataset, read as training reads them. Empty if they are not repeatable."""
    parts, values = {}, 0
    for chosen in _spread(len(rows), _COMPUTED_ROWS):
        if (summaries := summarize_rows(rows, chosen, _summarize, emit)) is None:
            return {}
        part = parts[f"rows {chosen[0]}"] = _joined(summaries)
        if (values := values + part["values"]) > _COMPUTED_VALUES:
            break
    return parts


def _stored_parts(dataset: Any) -> dict[str, Part]:
    """Many more rows, and usually all, of a dataset that is cheap and safe to read."""
    if (stored := stored_rows(dataset)) is None:
        return {}
    summaries, values = [], 0
    for chosen in _spread(len(dataset), _STORED_ROWS):
        summaries.append(_summarize(stored.read(chosen)))
        if (values := values + summaries[-1]["values"]) > _STORED_VALUES:
            break
    return {
        f"{stored.form} {start}": _joined(summaries[start : start + _READS_PER_PART])
        for start in range(0, len(summaries), _READS_PER_PART)
    }


def _spread(rows: int, most: int) -> Iterator[list[int]]:
    """Yield small sets of evenly spaced rows, which have no row in common."""
    stride = -(-rows // SAMPLED_ROWS)
    for start in range(min(stride, most // SAMPLED_ROWS)):
        yield list(range(start, rows, stride))


def _joined(parts: list[Part]) -> Part:
    return Part(
        hash=content_hash([part["hash"] for part in parts])[:16],
        float_sum=_weighted_sum(np.array([part["float_sum"] for part in parts])),
        floats=sum(part["floats"] for part in parts),
        values=sum(part["values"] for part in parts),
    )


@dataclass
class _Found:
    floats: list[Any] = field(default_factory=lambda: [np.zeros(0)])
    values: int = 0


def _summarize(row: Any) -> Part:
    found = _Found()
    exact = content_hash(_portable(row, found))
    # arcsinh makes a rounding error equally small at any magnitude.
    floats = np.arcsinh(np.nan_to_num(np.concatenate(found.floats)))
    advance()
    return Part(
        hash=exact, float_sum=_weighted_sum(floats), floats=len(floats), values=found.values
    )


def _weighted_sum(values: Any) -> float:
    bits = scrambled(derive("row sample"), np.arange(len(values))).astype(np.int64)
    # No weight is near 0, and no two are alike, so that a change or a swap shows.
    return float((values * (np.sign(bits) / 2 + bits / 2**63)).sum())


def _portable(value: Any, found: _Found, depth: int = _MAX_DEPTH) -> Any:
    """`value` without the folders of its paths, and with its floats moved to `found`."""
    if isinstance(value, str | bytes):
        found.values += len(value)
        if isinstance(value, str) and len(value) < _MAX_PATH and _PATH.fullmatch(value):
            return value.partition("?")[0].rpartition("/")[2]
        return value
    if not depth:
        return None
    if isinstance(value, Mapping):
        return {key: _portable(value[key], found, depth - 1) for key in sorted(value, key=repr)}
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if not (kinds <= {int, bool} or kinds == {float}):
            return [_portable(item, found, depth - 1) for item in value]
        value = np.array(value)
    if isinstance(value, Tensor):
        found.values += value.numel()
        if not value.is_floating_point() or value.layout != torch.strided:
            return value
        found.floats.append(_thinned(value.detach()).cpu().double().numpy())
    elif isinstance(value, float | np.ndarray) or hasattr(value, "__array_interface__"):
        value = np.asarray(value)
        found.values += value.size
        if value.dtype.kind != "f":
            return value
        found.floats.append(_thinned(value))
    elif hasattr(value, "__dict__"):
        return None if callable(value) else _portable(vars(value), found, depth - 1)
    else:
        return value
    return f"floats{tuple(value.shape)}"


def _thinned(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat[:: len(flat) // _MAX_FLOATS + 1]
