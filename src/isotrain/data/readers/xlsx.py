"""Read one sheet of an Excel workbook, with each cell as text."""

import datetime
import io
import json
import re
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from isotrain.config.reading import Reading
from isotrain.data.columns import list_names, name_key
from isotrain.data.readers.base import DataFile, in_groups
from isotrain.data.readers.grid import GridTable, take_sample
from isotrain.data.readers.header import Record, filled
from isotrain.errors import InputError, counted, did_you_mean

# A workbook escapes control characters: the CR of a pasted line break is _x000D_.
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_")
_DAMAGED = (zipfile.BadZipFile, ParseError, KeyError, IndexError, ValueError, TypeError, OSError)


class SheetTable(GridTable):
    unit = "row"

    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        # Parsing a workbook is slow, so later passes read a copy of the cells.
        with tempfile.NamedTemporaryFile(prefix="isotrain-sheet-", delete=False) as copy:
            self._copy = Path(copy.name)
        weakref.finalize(self, self._copy.unlink, missing_ok=True)
        self._valueless = False
        with self._workbook(formulas=False) as workbook, self._copy.open("w") as stream:
            sheet = self._choose_sheet(workbook.worksheets, reading.sheet, expected)
            for group in in_groups(self._cells(sheet), 256):
                stream.write(json.dumps(group) + "\n")
        self.decisions["sheet"] = sheet.title
        if not (sample := take_sample(self.records())):
            advice = " Choose another with --sheet." * (reading.sheet is not None)
            raise InputError(f"{self.name}: sheet {sheet.title!r} is empty.{advice}")
        width = max(len(cells) for _, cells in sample)
        padded = [(number, cells + [""] * (width - len(cells))) for number, cells in sample]
        self.choose_header(padded, reading, expected)
        self.scan()
        if self._valueless:
            self._note_formulas_without_values(sheet.title)

    def records(self) -> Iterator[Record]:
        with self._copy.open() as stream:
            for line in stream:
                yield from map(tuple, json.loads(line))

    @contextmanager
    def _workbook(self, *, formulas: bool) -> Iterator[Any]:
        with self.file.open() as stream, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # It warns of unsupported styles.
            # Reading a zip file needs many seeks, which are slow in a compressed or remote file.
            source = stream if isinstance(stream, io.BufferedReader) else io.BytesIO(stream.read())
            try:
                with closing(
                    openpyxl.load_workbook(
                        source, read_only=True, data_only=not formulas, keep_links=False
                    )
                ) as workbook:
                    for sheet in workbook.worksheets:
                        sheet.reset_dimensions()  # Some writers declare too few rows.
                    yield workbook
            except _DAMAGED as error:
                raise InputError(
                    f"{self.name} is not a whole .xlsx workbook ({error}). If it is a zip archive, "
                    "unpack it; if not, save it again."
                ) from None

    def _cells(self, sheet: Any) -> Iterator[Record]:
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = [_shown(cell) for cell in row]
            if not self._valueless and "" in cells:
                self._valueless = any(map(_may_be_uncomputed, row))
            while cells and not cells[-1]:
                cells.pop()
            yield number, cells

    def _choose_sheet(self, sheets: list[Any], wanted: str | None, expected: Sequence[str]) -> Any:
        titles = [sheet.title for sheet in sheets]
        if wanted is not None:
            numbers = [str(number) for number in range(1, len(sheets) + 1)]
            for names in (titles, [name_key(title) for title in titles], numbers):
                if (key := wanted if names is titles else name_key(wanted)) in names:
                    return sheets[names.index(key)]
            raise InputError(
                f"{self.name} has no sheet {wanted!r}. Its sheets are {list_names(titles)}."
                f"{did_you_mean(wanted, titles)} Choose one with --sheet."
            )
        if len(sheets) == 1:
            return sheets[0]
        tops = {
            sheet: [row for _, row in take_sample(islice(self._cells(sheet), 200))]
            for sheet in sheets
        }
        used = [sheet for sheet in sheets if tops[sheet]]
        keys = {name_key(name) for name in expected}
        left = used or sheets[:1]
        for suits in (
            lambda sheet: sheet.sheet_state == "visible",
            lambda sheet: any(keys <= set(map(name_key, row)) for row in tops[sheet][:30]),
            # Skip a sheet of notes: a few lines in one column. A long column may be data.
            lambda sheet: len(tops[sheet]) > 10 or sum(filled(row) > 1 for row in tops[sheet]) > 1,
        ):
            left = list(filter(suits, left)) or left
        if len(left) > 1:
            raise InputError(
                f"{self.name} has several sheets that may hold the data: "
                f"{list_names([sheet.title for sheet in left])}. Choose one with --sheet."
            )
        if others := [sheet.title for sheet in used if sheet is not left[0]]:
            self.note(f"read sheet {left[0].title!r} and not {list_names(others)}; see --sheet.")
        return left[0]

    def _note_formulas_without_values(self, title: str) -> None:
        count, first = 0, None
        with self._workbook(formulas=True) as written, self._workbook(formulas=False) as computed:
            rows = zip(written[title].iter_rows(), computed[title].iter_rows(), strict=True)
            for formulas, values in rows:
                for formula, value in zip(formulas, values, strict=True):
                    if formula.data_type == "f" and _may_be_uncomputed(value):
                        count, first = count + 1, first or formula.coordinate
        if count:
            self.note(
                f"{counted(count, 'formula')} with no saved result read as blank (first: {first}); "
                "open the workbook in a spreadsheet program and save it to compute them."
            )


def _may_be_uncomputed(cell: Any) -> bool:
    return cell is not EMPTY_CELL and cell.value is None and cell.data_type == "n"


def _shown(cell: Any) -> str:
    """Return the text that the sheet shows, but with unrounded numbers and ISO dates."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value) if "_x" in value else value
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    style = cell.number_format or ""
    if re.fullmatch(r"[0#.,]+ ?%", style):
        return _number(value * 100) + "%"
    if re.fullmatch("00+", style) and value >= 0 and value % 1 == 0:
        return _number(value).zfill(len(style))
    return _number(value)


def _number(value: float) -> str:
    # Spreadsheets show 15 digits, which hides the noise in 0.1 + 0.2.
    return str(value) if isinstance(value, int) else format(Decimal(f"{value:.15g}"), "f")
