"""Views of a table: a selection of renamed columns, and a selection of rows."""

import hashlib
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from isotrain.data.readers.combined import resized
from isotrain.data.table import Rows, Table

BATCH_ROWS = 1024
Mask = NDArray[np.bool_]


class Roles(Table):
    """Selected columns of a table, renamed to their roles in a task, such as "text" or "label"."""

    def __init__(self, source: Table, columns: dict[str, str]) -> None:
        self.source, self.sources = source, columns
        self.name, self.columns, self.notes = source.name, list(columns), source.notes
        types = source.arrow_types
        self.arrow_types = {role: types[name] for role, name in columns.items() if name in types}

    def of(self, rows: Rows) -> Rows:
        return Rows({role: rows.columns[name] for role, name in self.sources.items()}, rows.places)

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        sources = {role: self.sources[role] for role in names}
        for rows in self.source.batches_of(set(sources.values()), size):
            yield Rows({role: rows.columns[name] for role, name in sources.items()}, rows.places)

    def fingerprint(self) -> str:
        return self.fingerprint_of(self.columns)

    def fingerprint_of(self, names: Collection[str]) -> str:
        sources = {role: self.sources[role] for role in names}
        return f"{self.source.fingerprint_of(set(sources.values()))} {sorted(sources.items())}"


class Subset(Table):
    """The rows of a table for which `mask` is true."""

    def __init__(self, source: Table, mask: Mask, name: str | None = None) -> None:
        self.source, self.mask = source, mask
        self.name, self.columns, self.notes = name or source.name, source.columns, []
        self.arrow_types = source.arrow_types

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        return resized(self._selected(names, size), size)

    def fingerprint(self) -> str:
        return self.fingerprint_of(self.columns)

    def fingerprint_of(self, names: Collection[str]) -> str:
        return f"{self.source.fingerprint_of(names)} {hashlib.sha256(self.mask.data).hexdigest()}"

    def _selected(self, names: Collection[str], size: int) -> Iterator[Rows]:
        start = 0
        for rows in self.source.batches_of(names, size):
            yield rows.take(np.flatnonzero(self.mask[start : start + len(rows)]).tolist())
            start += len(rows)
