"""Fetch the rows that a task names as mistakes, and give them out in the order of their badness."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from isotrain.commands.evaluate.sources import ScoredSource
from isotrain.credentials import redact
from isotrain.data.indexed import IndexedRows, write_rows
from isotrain.data.joined import joined
from isotrain.data.table import Rows, Table
from isotrain.data.views import BATCH_ROWS, with_own_columns
from isotrain.engine.order import Indices
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.mistakes import Mistakes

_UNSHOWN_ROLES = ("image",)
"""Looking an image up reads its file."""


class _Row(NamedTuple):
    place: str
    cells: dict[str, Any]
    """By the data's own column names."""
    roles: dict[str, Any]


class Listing(Table):
    """The listed rows with their own columns, worst first."""

    def __init__(
        self,
        mistakes: Mistakes,
        read: Callable[[int], _Row],
        columns: list[str],
        types: Mapping[str, pa.DataType],
    ) -> None:
        self._mistakes, self._read, self._order = mistakes, read, mistakes.worst_first()
        self.name, self.columns, self.notes, self.arrow_types = "the data", columns, [], types
        self.added_types = mistakes.types

    def fingerprint(self) -> str:
        raise TypeError("a listing is never cached")

    def batches(self, size: int) -> Iterator[Rows]:
        for start in range(0, len(self._order), size):
            rows = [*map(self._row_at, self._order[start : start + size])]
            columns = {name: [row.cells.get(name) for row in rows] for name in self.columns}
            yield Rows(columns, [row.place for row in rows])

    def described(self, size: int) -> Iterator[tuple[Rows, dict[str, list[Any]]]]:
        """Each batch with the columns that are added to it: "place", and the task's."""
        for number, rows in enumerate(self.batches(size)):
            found = [*map(self._describe, self._order[number * size : (number + 1) * size])]
            added = {name: [each[name] for each in found] for name in self.added_types}
            yield rows, {"place": rows.places} | added

    def highlights(self) -> Iterator[dict[tuple[str, str], Any]]:
        """Of each row, only the cells that the model was given, and the added ones."""
        for position in self._order:
            row = self._row_at(position)
            parts = {
                "row": {"place": row.place},
                "role": row.roles,
                "added": self._describe(position),
            }
            yield {(part, name): cell for part in parts for name, cell in parts[part].items()}

    def _row_at(self, position: int) -> _Row:
        return self._read(int(self._mistakes.rows[position]))

    def _describe(self, position: int) -> dict[str, Any]:
        def in_roles(number: int) -> Rows:
            row = self._read(number)
            return Rows({role: [cell] for role, cell in row.roles.items()}, [row.place])

        return self._mistakes.describe(int(position), in_roles)


def list_rows(sources: list[ScoredSource], mistakes: Mistakes, scratch: Path) -> Listing:
    """The rows are read once, in the data's order, and wait on disk to be taken in another."""
    wanted = np.union1d(mistakes.rows, mistakes.quoted).astype(np.int64)
    write_rows(_picked(sources, wanted), scratch, "the data")
    stored, tables = IndexedRows(scratch), [with_own_columns(each.table) for each in sources]
    columns = [*dict.fromkeys(name for table in tables for name in table.columns)]
    # A column keeps its declared type only if every source that has it agrees.
    declared = ((n, {t.arrow_types.get(n) for t in tables if n in t.columns}) for n in columns)
    types = {name: kind for name, (kind, *others) in declared if kind is not None and not others}
    return Listing(mistakes, lambda row: stored[int(np.searchsorted(wanted, row))], columns, types)


def _picked(sources: list[ScoredSource], wanted: Indices) -> Iterator[_Row]:
    start = 0
    for source in sources:
        table = source.table
        roles = [role for role in table.columns if role not in _UNSHOWN_ROLES]
        size = table.most_rows or BATCH_ROWS
        both = with_own_columns(table).batches(size), table.batches_of(roles, size)
        for own, by_role in zip(*both, strict=True):
            low, high = np.searchsorted(wanted, [start, start + len(own)])
            for row in (wanted[low:high] - start).tolist():
                cells = {name: column[row] for name, column in own.columns.items()}
                given = {role: by_role.columns[role][row] for role in roles}
                yield _Row(redact(own.places[row]), cells, given)
            start += len(own)


def list_blocks(task: Task, sources: list[ScoredSource], mistakes: Mistakes) -> Listing:
    """A block of running text may span many rows, or be a small part of one, so it is decoded."""
    tokens = joined([source.tokens for source in sources])
    places = [pair for source in sources for pair in source.block_places()]

    def read(block: int) -> _Row:
        first, last = map(redact, places[block])
        text = task.tokenizer.decode(tokens.read(np.array([block]))[0]["input_ids"].tolist())
        return _Row(first, {"text": text, "last_place": last}, {"text": text})

    columns = ["text", "last_place"]
    return Listing(mistakes, read, columns, dict.fromkeys(columns, pa.string()))
