"""The base class for CSV files and Excel sheets: rows of text cells under a header."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from isotrain.config.reading import Reading
from isotrain.data.columns import list_names
from isotrain.data.readers.base import FileTable, check_column_count
from isotrain.data.readers.header import Record, find_header
from isotrain.data.table import Rows
from isotrain.data.values import excerpt
from isotrain.errors import InputError, counted

_SAMPLE_ROWS = 500
_SAMPLE_CHARACTERS = 4_000_000
_SAMPLE_CELLS = 250_000
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt):?\s*", re.IGNORECASE)


def take_sample(records: Iterator[Record]) -> list[Record]:
    """Return the first rows that are not empty."""
    sample, characters, cells = [], 0, 0
    for record in islice((row for row in records if "".join(row[1]).strip()), _SAMPLE_ROWS):
        sample.append(record)
        characters += sum(map(len, record[1]))
        cells += len(record[1])
        if characters > _SAMPLE_CHARACTERS and len(sample) >= 5:
            break
        if cells > _SAMPLE_CELLS and len(sample) >= 64:  # A header may be up to 30 rows down.
            break
    return sample


class GridTable(FileTable):
    unit: str
    """The word for a record's position in messages: "line" or "row"."""

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """Yield every row from the top of the file, including the empty ones."""

    def check_width(self, record: Record, named: int) -> None:
        """Called for a row wider or narrower than the header. Raise if the format forbids that."""

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        prefix = f"{self.name}, {self.unit} "
        position_of = dict(zip(self.columns, self._positions, strict=True))
        positions = [position_of[name] for name in names]
        body = ((number, [cells[i] for i in positions]) for number, cells in self._body(Counter()))
        for group in self.counted_groups(body, size):
            columns = {name: [cells[i] for _, cells in group] for i, name in enumerate(names)}
            yield Rows(columns, [f"{prefix}{number}" for number, _ in group])

    def choose_header(
        self, sample: list[Record], reading: Reading, expected: Sequence[str]
    ) -> None:
        number, sure = reading.header_row, True
        if number is None:
            number, sure = find_header(sample, expected, f"{self.name}, {self.unit}")
        self.header_number = number
        self.decisions["header_row"] = number
        self.header: list[str] = []
        if number:
            start, self.header = next((r for r in self.records() if r[0] >= number), (0, []))
            if start != number or not "".join(self.header).strip():
                raise InputError(
                    f"{self.place(number)} holds no column names. Correct --header-row."
                )
        self.width = len(self.header or sample[0][1])
        check_column_count(self.width, self.place(number or sample[0][0]))
        if reading.header_row is not None:
            return
        if not number:
            self.note(
                f"found no header, so the columns are column_1 and so on; if {self.unit} "
                f"{sample[0][0]} is one, give --header-row {sample[0][0]}."
            )
        elif above := sum(start < number for start, _ in sample):
            self.note(
                f"took {self.unit} {number} as the header and skipped {counted(above, self.unit)} "
                "of text above it; if that is wrong, give --header-row."
            )
        elif not sure:
            self.note(
                f"took {self.unit} {number} as the header; if it is data, give --header-row 0."
            )

    def scan(self) -> None:
        """Check and count every row, and decide the columns."""
        import pyarrow as pa

        skipped: Counter[str] = Counter()
        names = self.header
        kept = {position for position, name in enumerate(names) if name.strip()}
        unused = set(range(self.width)) - kept
        width, count, last = self.width, 0, None
        for last in self._body(skipped):
            count += 1
            cells = last[1]
            if len(cells) > width:
                unused.update(range(width, len(cells)))
                width = len(cells)
            if unused and (used := {i for i in unused if i < len(cells) and cells[i].strip()}):
                kept |= used
                unused -= used
        self.row_count, self.width = count, width
        self._positions = sorted(kept)
        self.columns = self._name_columns([*names, *[""] * (width - len(names))])
        self.arrow_types = dict.fromkeys(self.columns, pa.string())
        for kind, total in skipped.items():
            self.note(f"skipped {counted(total, kind)}.")
        if unused:
            self.note(f"left out {counted(len(unused), 'column')} with no name and no values.")
        if last and _TOTAL.fullmatch(first := next((c for c in last[1] if c.strip()), "")):
            self.note(
                f"{self.unit} {last[0]} starts with {excerpt(first)} and is read as a row like "
                "any other; delete it if it is a sum."
            )

    def _body(self, skipped: Counter[str]) -> Iterator[Record]:
        """Yield the data rows, padded to at least `width` cells."""
        width, start = self.width, self.header_number
        named = max((i + 1 for i, name in enumerate(self.header) if name.strip()), default=width)
        repeat = self.header if named > 1 else None
        empty = 0
        for record in self.records():
            number, cells = record
            if number <= start:
                continue
            # In a single-column file, an explicit blank cell such as "" still counts as a row.
            if not cells or (not cells[0].strip() and width > 1 and not "".join(cells).strip()):
                empty += 1
                continue
            if empty:
                skipped["empty row"] += empty
                empty = 0
            if len(cells) != width:
                self.check_width(record, named)
                cells.extend([""] * (width - len(cells)))
            if (
                repeat
                and cells[1] == repeat[1]
                and [cells[0].lstrip("\ufeff"), *cells[1:]] == repeat
            ):
                skipped["repeated header"] += 1
                continue
            yield record

    def _name_columns(self, header: list[str]) -> list[str]:
        taken = set(header)
        names: dict[str, None] = {}
        renamed = []
        for position in self._positions:
            name = stem = header[position] if header[position].strip() else f"column_{position + 1}"
            copy = 1
            while name in names or (name != header[position] and name in taken):
                copy += 1
                name = f"{stem}_{copy}"
            if name != header[position] and self.header:
                renamed.append(name)
            names[name] = None
        if renamed:
            self.note(f"columns with no name or a repeated one are called {list_names(renamed)}.")
        return list(names)
