"""Read CSV and TSV, detecting the delimiter and the quoting."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from isotrain.config.reading import Reading
from isotrain.data.readers import quoting
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.csv_records import (
    DELIMITERS,
    NO_DELIMITER,
    Dialect,
    split_alone,
    split_records,
)
from isotrain.data.readers.decoding import TextFile
from isotrain.data.readers.grid import GridTable, take_sample
from isotrain.data.readers.header import Record, is_usual_name
from isotrain.data.values import excerpt, looks_like_number
from isotrain.errors import InputError, counted

_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)


class CsvTable(GridTable):
    unit = "line"
    usual_delimiter = ","

    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self._text = TextFile(self, reading.encoding)
        self._reading = reading
        self._checking = False
        declared = _SEP_LINE.fullmatch(next(self._text.lines(), ""))
        self._lines_above = max((reading.header_row or 1) - 1, int(bool(declared)))
        delimiter = reading.delimiter or (declared and declared[1]) or self._detect(expected)
        self._dialect = self._dialect_for(delimiter)
        if self._dialect.spaced:
            self.note("dropped the spaces that follow the separators.")
        notes = list(self.notes)
        try:
            self._read(expected)
        except InputError:
            if not self._try_unusual_quoting(notes, expected):
                raise
        doubtful = self._strays and reading.quoting is None
        if doubtful and not self._try_unusual_quoting(notes, expected) and delimiter == "\t":
            self._try_without_quoting(notes, expected)
        if reading.quoting is None and (how := quoting.describe(self._dialect)):
            other = "standard" if self._dialect.quote == "'" else "none"
            self.note(f"{how}; if that is wrong, give --quoting {other}.")
        self.decisions["dialect"] = self._dialect

    def records(self) -> Iterator[Record]:
        checks = (self._stray, self._multiline) if self._checking else ()
        return split_records(self._lines(), self._dialect, self.name, *checks)

    def check_width(self, record: Record, named: int) -> None:
        number, cells = record
        surplus = "".join(cells[self.width :]).strip()
        if len(cells) >= named and not surplus and not self._splits_prose(cells):
            return
        quotes = "single quotes" if self._dialect.quote == "'" else "double quotes"
        cause = (
            f"Put cells that hold {self._dialect.delimiter!r} in {quotes}"
            if len(cells) > self.width
            else f"Fill in the missing cells, and put cells that hold line breaks in {quotes}"
        )
        if cells[0].startswith("```"):
            cause = "Remove the Markdown code fence"
        raise InputError(
            f"{self.place(number)}: found {counted(len(cells), 'cell')} where the table has "
            f"{self.width}: {excerpt(cells)}. {cause}; or give --delimiter, --quoting or "
            "--header-row if the file was misread."
        )

    def _lines(self) -> Iterator[str]:
        lines = self._text.lines(newline="")
        # Blank the lines above the header instead of dropping them, to keep the line numbers.
        blanked = ("\n" for _ in zip(range(self._lines_above), lines, strict=False))
        return chain(blanked, lines)

    def _sample(self, dialect: Dialect) -> list[Record]:
        return take_sample(split_records(self._lines(), dialect, self.name))

    def _raw_sample(self) -> str:
        return "\n".join(cells[0] for _, cells in self._sample(Dialect(NO_DELIMITER, quoted=False)))

    def _dialect_for(self, delimiter: str) -> Dialect:
        given = self._reading.quoting
        standard = self._with_spacing(Dialect(delimiter, given != "none"))
        top = take_sample((0, [line]) for line in self._lines())
        if found := quoting.detect_quoting([line for _, (line,) in top], standard, given):
            return found
        return next(iter(quoting.unusual_dialects(standard, given) if given else []), standard)

    def _read(self, expected: Sequence[str]) -> None:
        self._strays = self._multilines = self._first_stray = self._first_multiline = 0
        sample = self._sample(self._dialect)
        if not sample:
            below = " from --header-row on" if self._reading.header_row else ""
            raise InputError(f"{self.name} is empty{below}.")
        self.choose_header(sample, self._reading, expected)
        self._seen = {pair for _, cells in sample for pair in enumerate(cells) if len(pair[1]) < 99}
        self._checking = True
        try:
            self.scan()
        finally:
            self._checking, self._seen = False, set()
        if self._strays:
            self.note(
                f"{counted(self._strays, 'line')} with quotes that break the CSV rules, each read "
                f"as one row with stray quotes kept (first: line {self._first_stray})."
            )
        if self._multilines:
            self.note(
                f"{counted(self._multilines, 'row')} with a quoted cell that spans lines "
                f"(first: line {self._first_multiline})."
            )

    def _try_unusual_quoting(self, notes: list[str], expected: Sequence[str]) -> bool:
        """Read the file in another dialect, whose first sign may come after the sample."""
        before = dict(vars(self))
        standard = replace(self._dialect, quote='"', backslash=False)
        for dialect in quoting.unusual_dialects(standard, self._reading.quoting):
            if dialect == before["_dialect"] or standard.delimiter == NO_DELIMITER:
                continue
            with suppress(InputError):
                if any(map(quoting.sign_of(dialect).search, self._lines())):
                    self._dialect, self.notes = dialect, list(notes)
                    self._read(expected)
                    if not self._strays and not (dialect.quote == "'" and self._multilines):
                        return True
        vars(self).update(before)
        return False

    def _try_without_quoting(self, notes: list[str], expected: Sequence[str]) -> None:
        """After a stray quote, read quotes as plain text. Most programs never quote TSV cells."""
        top = self._raw_sample()
        if top.startswith('"') or '"""' in top:
            return  # This file does quote its cells.
        as_quoted = dict(vars(self))
        self._dialect, self.notes = replace(self._dialect, quoted=False), notes
        try:
            self._read(expected)
            self.note("read its quotes as text, as --quoting none does.")
        except InputError:
            vars(self).update(as_quoted)

    def _stray(self, record: Record) -> None:
        number, cells = record
        if number <= self.header_number:
            return
        quote = self._dialect.quote
        opened = next((i for i, cell in enumerate(cells) if cell.startswith(quote)), len(cells))
        if (
            self._reading.quoting is not None
            or len(cells) != self.width
            or self._splits_prose(cells[opened : opened + 2])
        ):
            raise InputError(
                f"{self.place(number)}: a quote is not closed, or is not doubled inside a quoted "
                f"cell: {excerpt(self._dialect.delimiter.join(cells[opened:] or cells))}. Correct "
                "it, or give --quoting none if quotes in this file are ordinary text."
            )
        self._strays += 1
        self._first_stray = self._first_stray or number

    def _multiline(self, record: Record, lines: list[str]) -> None:
        number, cells = record
        self._multilines += 1
        self._first_multiline = self._first_multiline or number
        if self._reading.quoting or number <= self.header_number or self.width == 1:
            return
        # Two stray quotes can form one valid cell. Suspect that if the lines in it look like rows.
        merged = next((i for i, cell in enumerate(cells) if "\n" in cell or "\r" in cell), 0)
        rows = (split_alone(line, self._dialect) for line in lines if line.strip())
        if len(cells) < self.width or all(self._fits(row, cells, merged) for row in rows):
            raise InputError(
                f"{self.place(number)}: a quote opens a cell that runs to line "
                f"{number + len(lines) - 1}, which may swallow other rows. Give --quoting none if "
                f"each line is a row, or --quoting {quoting.name_of(self._dialect)} if the cell "
                "does span these lines."
            )

    def _fits(self, row: list[str], model: list[str], merged: int) -> bool:
        return len(row) == self.width and (
            self._dialect.delimiter == "\t"
            or all(
                position == merged
                or (position, cell) in self._seen
                or cell == model[position]
                or (looks_like_number(cell) and looks_like_number(model[position]))
                for position, cell in enumerate(row)
            )
        )

    def _splits_prose(self, cells: list[str]) -> bool:
        """Whether the separators look like the punctuation of a sentence."""
        return self._dialect.delimiter != "\t" and any(
            cell.startswith(" ") and cell.strip() for cell in cells[1:]
        )

    def _with_spacing(self, dialect: Dialect) -> Dialect:
        if dialect.delimiter not in ",;|":
            return dialect
        lines = _without_quoted_text(self._raw_sample()).split("\n")
        rows = [line.split(dialect.delimiter) for line in lines if dialect.delimiter in line]
        starts = [{cell[:1] for cell in row[1:]} - {"", '"'} for row in rows]
        spaced = [found == {" "} for found in starts if found]
        return replace(dialect, spaced=sum(spaced) > 0.7 * len(spaced) and starts[0] == {" "})

    def _detect(self, expected: Sequence[str]) -> str:
        quoted = self._reading.quoting != "none"
        top = self._raw_sample()
        outside = _without_quoted_text(top) if quoted else top
        scores = {}
        for delimiter in DELIMITERS:
            if delimiter in top:
                sample = self._sample(self._dialect_for(delimiter))
                if score := _score([cells for _, cells in sample], outside, delimiter, expected):
                    scores[delimiter] = score
        if not scores:
            if any(mark in outside for mark in DELIMITERS):
                self.note("read as a single column; if it has more, give --delimiter.")
            return NO_DELIMITER
        best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
        if len(best) > 1 and "\t" not in best:
            raise InputError(
                f"{self.name}: can't tell whether {best[0]!r} or {best[1]!r} separates the cells. "
                "Give --delimiter."
            )
        delimiter = "\t" if "\t" in best else best[0]
        if delimiter != self.usual_delimiter:
            self.note(f"cells are separated by {delimiter!r}.")
        return delimiter


class TsvTable(CsvTable):
    usual_delimiter = "\t"


def _without_quoted_text(text: str) -> str:
    return re.sub(r'"[^"]*"', '"', text)


def _score(
    rows: list[list[str]], text: str, delimiter: str, expected: Sequence[str]
) -> tuple[bool, float, bool, bool] | None:
    """Score how well `delimiter` splits the sample into a table. Return None if it doesn't."""
    wide = [cells for cells in rows if len(cells) > 1]
    if not wide:
        return None
    width, count = Counter(map(len, wide)).most_common(1)[0]
    share = count / len(rows)
    named = any(is_usual_name(cell, expected) for cell in wide[0])
    prose = delimiter != "\t" and not re.search(re.escape(delimiter) + "[^ ]", text)
    decimal = delimiter == "," and not re.search(r"\D,|,\D", text)
    if not named:
        one_name = len(rows[0]) == 1 and is_usual_name(rows[0][0], expected)
        if one_name and (prose or decimal or count < len(rows) - 1):
            return None
        headed = len(rows[0]) > 1 and not any(" " in cell.strip() for cell in rows[0])
        if not headed and (share < 0.5 or (prose and share < 0.9)):
            return None
    return named and len(wide[0]) == width, share, not prose, not decimal
