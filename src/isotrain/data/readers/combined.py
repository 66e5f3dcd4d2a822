"""Read several files as one table."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from isotrain.data.columns import list_names, name_key
from isotrain.data.readers.base import FileTable
from isotrain.data.table import Rows, Table
from isotrain.errors import InputError

_MOST_NOTES = 12


def resized(batches: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Regroup batches so that each has `size` rows, except perhaps the last."""
    waiting = Rows({}, [])
    for batch in batches:
        if len(batch) == size and not waiting:
            yield batch
            continue
        joined = {name: waiting.columns.get(name, []) + new for name, new in batch.columns.items()}
        waiting = Rows(joined, waiting.places + batch.places)
        while len(waiting) >= size:
            yield waiting.take(range(size))
            waiting = waiting.take(range(size, len(waiting)))
    if waiting:
        yield waiting


class CombinedTable(Table):
    """Columns are matched by name, and keep the spelling of the first file that has them."""

    def __init__(self, name: str, parts: Sequence[FileTable]) -> None:
        self.name = name
        self.columns = []
        self._parts = parts
        self._names = [self._match(part) for part in parts]
        notes = [
            f"{part.name} lacks {list_names(lacking)}, read as blank there."
            for part, names in zip(parts, self._names, strict=True)
            if (lacking := [column for column in self.columns if column not in names])
        ]
        notes += [note for part in parts for note in part.notes]
        self.notes = notes[:_MOST_NOTES]
        if len(notes) > _MOST_NOTES:
            self.notes.append(f"{name}: {len(notes) - _MOST_NOTES:,} more notes on its files.")
        types: dict[str, set[object]] = {column: set() for column in self.columns}
        for part, names in zip(parts, self._names, strict=True):
            for column, own in names.items():
                types[column].add(part.arrow_types.get(own))
        self.arrow_types = {
            column: found.pop()
            for column, found in types.items()
            if len(found) == 1 and None not in found
        }

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        return resized(self._aligned(names, size), size)

    def fingerprint(self) -> str:
        return self.fingerprint_of(self.columns)

    def fingerprint_of(self, names: Collection[str]) -> str:
        digest = hashlib.sha256()
        for part, own in zip(self._parts, self._names, strict=True):
            # A part that was opened by its head may have columns that were not matched.
            matched = [own.get(name) for name in sorted(names)]
            digest.update(f"{part.fingerprint()} {matched!a}".encode())
        return digest.hexdigest()

    def part_at(self, place: str) -> FileTable:
        """The file that a row came from, which its place starts with."""
        named = (part for part in self._parts if place.startswith(part.name))
        return max(named, key=lambda part: len(part.name))

    def _aligned(self, wanted: Collection[str], size: int) -> Iterator[Rows]:
        for part, names in zip(self._parts, self._names, strict=True):
            for rows in part.batches_of([names[c] for c in wanted if c in names], size):
                columns = {
                    column: rows.columns[names[column]] if column in names else [None] * len(rows)
                    for column in wanted
                }
                yield Rows(columns, rows.places)

    def _match(self, part: FileTable) -> dict[str, str]:
        """Map the table's column names to those in `part`, and add the part's new columns."""
        known, present = set(self.columns), set(part.columns)
        free = {name_key(name): name for name in self.columns if name not in present}
        names = {own if own in known else free.pop(name_key(own), own): own for own in part.columns}
        new = [name for name in names if name not in known]
        shared = len(names) - len(new)
        # One column missing and another new is more likely a renaming than two optional fields.
        if new and shared < len(known) and not (shared and part.optional_columns):
            raise InputError(
                f"{part.name} has the columns {list_names(part.columns)}, but the files before it "
                f"have {list_names(self.columns)}. Rename the columns to match, or give only "
                "the files that belong together, by name or with a pattern."
            )
        self.columns += new
        return names
