"""A fingerprint of a user's training rows, which the adapters store with each checkpoint.

It is made of parts, each of rows that are spread over the whole dataset. Parts are added for a
short time only, and two fingerprints are compared on the parts that both have.
"""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from isotrain.engine.seeds import derive, scrambled
from isotrain.events import Notice
from isotrain.integrations.generators import own_generators_restored
from isotrain.workloads.custom.dataset import DatasetExamples
from isotrain.workloads.custom.fingerprints import SAMPLED_ROWS, content_hash, summarize_rows

_SECONDS = 2.0
_MAX_PARTS = 256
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


@dataclass
class RowSample:
    parts: list[Part] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def sample_rows(rows: DatasetExamples) -> RowSample:
    """This seeds the global generators, and leaves the dataset's own as they were."""
    sample, deadline = RowSample(), time.monotonic() + _SECONDS
    stride = -(-len(rows) // SAMPLED_ROWS)

    def emit(event: object) -> None:
        assert isinstance(event, Notice)
        sample.notices.append(f"{event.text} {_UNCHECKED}")

    with own_generators_restored(rows.dataset):
        for start in range(min(stride, _MAX_PARTS)):
            try:
                summaries = summarize_rows(rows, range(start, len(rows), stride), _summarize, emit)
            except Exception as error:  # Training raises it too, if it ever needs that row.
                cause = repr(error.__cause__ or error)
                return RowSample(notices=[f"Sampling the rows failed with {cause}. {_UNCHECKED}"])
            if summaries is None:
                return RowSample(notices=sample.notices)
            sample.parts.append(_joined(summaries))
            if time.monotonic() > deadline:
                break
    return sample


def same_rows(first: list[Part], second: list[Part]) -> bool:
    return all(
        one["hash"] == other["hash"]
        and abs(one["float_sum"] - other["float_sum"]) <= _ROUNDING * math.sqrt(one["floats"])
        for one, other in zip(first, second, strict=False)
    )


def _joined(parts: list[Part]) -> Part:
    return Part(
        hash=content_hash([part["hash"] for part in parts])[:16],
        float_sum=_weighted_sum(np.array([part["float_sum"] for part in parts])),
        floats=sum(part["floats"] for part in parts),
    )


def _summarize(row: Any) -> Part:
    arrays: list[Any] = [np.zeros(0)]
    exact = content_hash(_portable(row, arrays))
    # arcsinh makes a rounding error equally small at any magnitude.
    values = np.arcsinh(np.nan_to_num(np.concatenate(arrays)))
    return Part(hash=exact, float_sum=_weighted_sum(values), floats=len(values))


def _weighted_sum(values: Any) -> float:
    bits = scrambled(derive("row sample"), np.arange(len(values))).astype(np.int64)
    # No weight is near 0, and no two are alike, so that a change or a swap shows.
    return float((values * (np.sign(bits) / 2 + bits / 2**63)).sum())


def _portable(value: Any, floats: list[Any], depth: int = _MAX_DEPTH) -> Any:
    """`value` without the folders of its paths, and with its floats moved to `floats`."""
    if isinstance(value, str):
        is_path = len(value) < _MAX_PATH and _PATH.fullmatch(value)
        return value.partition("?")[0].rpartition("/")[2] if is_path else value
    if not depth:
        return None
    if isinstance(value, Mapping):
        return {key: _portable(value[key], floats, depth - 1) for key in sorted(value, key=repr)}
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if kinds <= {int, bool}:
            return np.array(value) if value else []
        if kinds != {float}:
            return [_portable(item, floats, depth - 1) for item in value]
        value = np.array(value)
    if isinstance(value, float | np.floating):
        value = np.array(value)
    if isinstance(value, Tensor):
        if not value.is_floating_point() or value.layout != torch.strided:
            return value
        floats.append(_thinned(value.detach()).cpu().double().numpy())
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        floats.append(_thinned(value))
    elif hasattr(value, "__array_interface__") or not hasattr(value, "__dict__"):
        return value
    else:
        return None if callable(value) else _portable(vars(value), floats, depth - 1)
    return f"floats{tuple(value.shape)}"


def _thinned(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat[:: len(flat) // _MAX_FLOATS + 1]
