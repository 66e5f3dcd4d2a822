"""Views of a table: a selection of renamed columns, and a selection of rows."""

import hashlib
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from isotrain.data.pictures import PictureFinder
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.combined import CombinedTable, resized
from isotrain.data.table import Rows, Table

BATCH_ROWS = 1024
_IMAGE_ROWS = 32
Mask = NDArray[np.bool_]


class Recolumned(Table):
    """A table with the rows of `source`, and other columns."""

    source: Table


class Renamed(Recolumned):
    """Selected columns of a table. `columns` maps each new name to the one in `source`."""

    def __init__(self, source: Table, columns: dict[str, str]) -> None:
        self.source, self.sources = source, columns
        self.name, self.columns, self.notes = source.name, list(columns), source.notes
        types = source.arrow_types
        self.arrow_types = {role: types[name] for role, name in columns.items() if name in types}

    def of(self, rows: Rows) -> Rows:
        return self._converted(rows, self.sources)

    def _converted(self, rows: Rows, sources: dict[str, str]) -> Rows:
        return Rows({role: rows.columns[name] for role, name in sources.items()}, rows.places)

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        sources = {role: self.sources[role] for role in names}
        for rows in self.source.batches_of(set(sources.values()), size):
            yield self._converted(rows, sources)

    def fingerprint(self) -> str:
        return self.fingerprint_of(self.columns)

    def fingerprint_of(self, names: Collection[str]) -> str:
        sources = {role: self.sources[role] for role in names}
        return f"{self.source.fingerprint_of(set(sources.values()))} {sorted(sources.items())}"


class Roles(Renamed):
    """Columns named for their roles in a task, such as "text". An "image" cell is a `Picture`."""

    def __init__(self, source: Table, columns: dict[str, str]) -> None:
        super().__init__(source, columns)
        self._finder = PictureFinder()
        self.most_rows = _IMAGE_ROWS if "image" in columns else None

    def _converted(self, rows: Rows, sources: dict[str, str]) -> Rows:
        rows = super()._converted(rows, sources)
        if "image" in sources:
            rows.columns["image"] = [
                self._finder.find(cell, place, _file_of(self.source, place))
                for cell, place in zip(rows.columns["image"], rows.places, strict=True)
            ]
        return rows

    def fingerprint_of(self, names: Collection[str]) -> str:
        if "image" not in names:
            return super().fingerprint_of(names)
        # A table of paths stays the same when one of its images changes.
        digest = hashlib.sha256()
        for rows in self.batches_of(["image"], _IMAGE_ROWS):
            for picture in rows.columns["image"]:
                digest.update(f"{picture.digest or picture.problem}\n".encode())
        return f"{super().fingerprint_of(set(names) - {'image'})} {digest.hexdigest()}"


def _file_of(table: Table, place: str) -> DataFile | None:
    """The file that holds the row at `place`, or None if the rows came from Python."""
    if isinstance(table, Renamed | Subset):
        return _file_of(table.source, place)
    if isinstance(table, CombinedTable):
        table = table.part_at(place)
    return table.file if isinstance(table, FileTable) else None


class Subset(Table):
    """The rows of a table for which `mask` is true."""

    def __init__(self, source: Table, mask: Mask, name: str | None = None) -> None:
        self.source, self.mask = source, mask
        self.name, self.columns, self.notes = name or source.name, source.columns, []
        self.arrow_types, self.most_rows = source.arrow_types, source.most_rows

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


def with_own_columns(table: Table) -> Table:
    """The same rows, with the columns that their source has."""
    if isinstance(table, Subset):
        return Subset(with_own_columns(table.source), table.mask, table.name)
    return with_own_columns(table.source) if isinstance(table, Recolumned) else table
