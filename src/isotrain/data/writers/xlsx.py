"""Write an Excel workbook in which every cell is text, so that none is run or converted."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from isotrain.data.table import Table
from isotrain.data.writers.text import to_bytes, to_cell
from isotrain.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_CELL_CHARACTERS = 1_048_575, 16_384, 32_767
"""What a sheet holds below its header. openpyxl would cut a longer cell without a word."""

_REMEDY = "Write a .csv, .jsonl or .parquet file instead."
# XML can't hold these characters. A workbook writes them as _x000D_, so that is escaped too.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class SheetWriter:
    def __init__(self, sheet: Any, names: list[str]) -> None:
        self._sheet, self._names, self._rows = sheet, names, 0
        self._append(names, "The header")

    def write(self, columns: dict[str, list[Any]]) -> None:
        for row in zip(*(columns[name] for name in self._names), strict=True):
            self._rows += 1
            self._append(list(row), f"Row {self._rows:,} of the output")

    def notes(self) -> list[str]:
        return []

    def _append(self, values: list[Any], place: str) -> None:
        cells = [WriteOnlyCell(self._sheet, _text(value, place)) for value in values]
        for cell in cells:
            cell.data_type, cell.number_format = "s", "@"  # The format keeps an edited cell text.
        self._sheet.append(cells)


@contextmanager
def sheet_writer(stream: IO[bytes], table: Table, names: list[str]) -> Iterator[SheetWriter]:
    _check_fit(table, len(names))
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")
    try:
        yield SheetWriter(sheet, names)
    finally:
        workbook.save(stream)  # After a failure too: only this removes its temporary file.


def _check_fit(table: Table, columns: int) -> None:
    """Refuse input that a sheet can't hold, before any prediction is made."""
    if columns > MAX_COLUMNS:
        raise InputError(
            f"The output has {columns:,} columns, and a sheet holds {MAX_COLUMNS:,}. {_REMEDY}"
        )
    count = 0
    for rows in table.batches(64):
        if count + len(rows) > MAX_ROWS:
            place = rows.places[MAX_ROWS - count]
            raise InputError(f"{place}: a sheet holds only {MAX_ROWS:,} rows. {_REMEDY}")
        count += len(rows)
        for values in rows.columns.values():
            for value, place in zip(values, rows.places, strict=True):
                _text(value, place)


def _text(value: object, place: str) -> str:
    text = _UNWRITABLE.sub(
        lambda found: f"_x{ord(found[0]):04X}_", to_bytes(to_cell(value)).decode()
    )
    # Excel counts an emoji as two characters.
    if len(text.encode("utf-16-le")) > 2 * MAX_CELL_CHARACTERS:
        raise InputError(
            f"{place}: a cell is longer than the {MAX_CELL_CHARACTERS:,} characters that a sheet "
            f"holds. {_REMEDY}"
        )
    return text
