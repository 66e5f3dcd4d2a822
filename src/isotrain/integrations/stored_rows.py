"""Read many rows at once from a dataset that only holds them, and so runs none of a user's code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from isotrain.data.indexed import IndexedRows
from isotrain.data.sources import is_a


@dataclass(frozen=True)
class StoredRows:
    form: str
    """What `read` returns can be compared only between datasets of one form."""
    read: Callable[[list[int]], Any]


def stored_rows(dataset: Any) -> StoredRows | None:
    """Return None for any other dataset, and for a subclass, which may compute its rows."""
    kind = type(dataset)
    if kind is Subset and (whole := stored_rows(dataset.dataset)):
        read, indices = whole.read, dataset.indices
        return StoredRows(whole.form, lambda rows: read([int(indices[row]) for row in rows]))
    if kind in (list, tuple, IndexedRows):
        return StoredRows("list", lambda rows: [dataset[row] for row in rows])
    if kind in (TensorDataset, Tensor, np.ndarray):
        return StoredRows("arrays", dataset.__getitem__)
    if is_a(dataset, "datasets", "Dataset") and kind.__module__.startswith("datasets."):
        return None if dataset.format["type"] == "custom" else _arrow_rows(dataset)
    return None


def _arrow_rows(dataset: Any) -> StoredRows | None:
    """Only numbers and text count. An image, for one, may be stored as a path or as its bytes."""
    schema = dataset.data.schema
    names = sorted(name for name in dataset.format["columns"] if _is_plain(schema.field(name).type))
    tables = dataset.with_format("arrow")

    def read(rows: list[int]) -> list[Any]:
        table = tables[rows]
        return [_flattened(table[name].combine_chunks()) for name in names]

    return StoredRows(f"columns {','.join(names)}", read) if names else None


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_plain(kind: Any) -> bool:
    from pyarrow import types

    if _is_list(kind):
        return _is_plain(kind.value_type)
    numbers = types.is_integer, types.is_floating, types.is_boolean
    return any(test(kind) for test in (*numbers, types.is_string, types.is_large_string))


def _flattened(column: Any) -> Any:
    if _is_list(column.type):
        return _flattened(column.value_lengths()), _flattened(column.flatten())
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.hasobject:
        return values.tolist()
    return values if values.dtype.kind == "f" else values.astype(np.int64)
