"""Guess a file's format from its first lines, because extensions are often vague or wrong."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from isotrain.config.reading import Reading
from isotrain.data.readers import conll, fasttext
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.csv_records import DELIMITERS, Dialect, split_records
from isotrain.data.readers.decoding import marked_encoding
from isotrain.data.readers.header import is_usual_name
from isotrain.data.readers.quoting import detect_quoting
from isotrain.data.values import looks_like_number

_BYTES = 1 << 17
_LINES = 300
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\s*\[\s*"')
_ENTITY_TAG = re.compile(r"O|[BIESLUM]([-_]\S+)?")


class Guess(NamedTuple):
    format: str
    description: str
    certain: bool
    """False if plain text can look like this too, as a play with a tab after each speaker does."""
    delimiter: str | None = None


class Sample:
    """The start of a file."""

    def __init__(self, file: DataFile, reading: Reading) -> None:
        head = file.head(_BYTES)
        self._reading, self._whole = reading, len(head) < _BYTES
        encoding = marked_encoding(head, reading.encoding) or reading.encoding or "utf-8"
        self._text = re.sub(r"\r\n?", "\n", head.decode(encoding, "replace").lstrip("\ufeff"))
        lines = self._text.split("\n")
        self._lines = (lines if self._whole else lines[:-1])[:_LINES]
        self._filled = [line for line in self._lines if line.strip()]

    def is_binary(self) -> bool:
        return len(re.findall(r"[\0-\x08\x0e-\x1a]", self._text)) * 100 > len(self._text)

    def guess(self, expected: Sequence[str], needs_labels: Callable[[], bool]) -> Guess | None:
        """Return None for plain text. If labels are needed, less evidence of a table is enough."""
        if self.is_binary():
            return None
        found = self.self_describing() or self._conll(certain=False)
        return found or self._table(expected, needs_labels)

    def self_describing(self) -> Guess | None:
        """Recognise the formats that can't be mistaken for a table of cells."""
        if self._is_json():
            return Guess("json", "JSON", True)
        labelled = [line for line in self._filled if fasttext.LABEL.search(line)]
        ends = [line for line in labelled if re.match(r"\s*__label__[^\s,;|]+(\s|$)", line)]
        ends = ends or [line for line in labelled if re.search(r"\s__label__\S+\s*$", line)]
        if len(ends) * 2 > len(self._filled):
            return Guess("fasttext", "fastText lines, with a label and a text", True)
        return self._conll(certain=True)

    def has_cells(self) -> bool:
        """Whether a delimiter follows the first word, as in `__label__a<TAB>text`."""
        return all(re.match(r"\S+(\t| *[,;|])|.*\t__label__", line) for line in self._filled[:5])

    def starts_like_json(self) -> bool:
        return self._text.lstrip().startswith(("{", "[", "```", "//"))

    def _is_json(self) -> bool:
        if not _JSON_START.match(self._text):
            return False
        text = self._text.lstrip()
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            # The sample may end inside the value. If it doesn't, the reader names the broken line.
            if self._whole and len(self._filled) == 1:
                return "{" in text[:99]
        else:
            rest = text[end:].lstrip(" \t\n,\ufeff")
            if not rest or isinstance(value, list):
                return not rest
            if text[end:].partition("\n")[0].strip(" \t,")[:1] not in ("", "{"):
                return False
        shaped = sum(bool(re.match(r'\s*([][{}"\d-]|true|false|null)', s)) for s in self._filled)
        return shaped >= 0.75 * len(self._filled)

    def _conll(self, *, certain: bool) -> Guess | None:
        lines = [line for line in self._filled if not line.startswith(("#", "-DOCSTART-"))]
        rows = [conll.fields_of(line) for line in lines]
        if not rows:
            return None
        width, count = Counter(map(len, rows)).most_common(1)[0]
        if width < 2 or count < 0.9 * len(rows):
            return None
        rows = [row for row in rows if len(row) == width]
        blank = [not line.strip() for line in self._lines]
        sentences = sum(before and not now for before, now in pairwise([True, *blank]))
        if conll.is_numbered(rows) and width == len(conll.CONLL_U_FIELDS):
            if sentences > 1 or any("_" in row for row in rows):
                return Guess("conll", "CoNLL-U", True)
            return None
        words = [row[1] if conll.is_numbered(rows[:2]) else row[0] for row in rows]
        if sum(" " in word.strip() for word in words) > 0.1 * len(rows) or sentences * 1.5 > count:
            return None
        tags = [row[-1].strip() for row in rows]
        for column in (tags, [row[min(2, width - 1)] for row in rows]):
            entities = sum(bool(_ENTITY_TAG.fullmatch(tag)) for tag in column) >= 0.8 * len(rows)
            if entities and "O" in column and (sentences > 1 or not certain):
                return Guess("conll", "CoNLL, with a token and its tag on each line", True)
        tagged = len(set(tags)) * 2 <= len(tags) or all(tag == tag.upper() for tag in tags)
        if certain or sentences < 2 or not tagged or any(" " in tag for tag in tags):
            return None
        if any(" " in cell.strip() for row in rows for cell in row[1:]) or count > 99 * sentences:
            return None
        return Guess("conll", "CoNLL, with a token and its tag on each line", False)

    def _table(self, expected: Sequence[str], needs_labels: Callable[[], bool]) -> Guess | None:
        given = self._reading.delimiter
        declared = re.fullmatch(r'"?sep=(.)"?\W*', self._lines[0] if self._lines else "")
        found: list[tuple[tuple[bool, float], Guess]] = []
        for delimiter in given or (
            declared[1] if declared else "\t" + DELIMITERS.replace("\t", "")
        ):
            if delimiter not in self._text or not (rows := self._rows(delimiter)):
                continue
            width = Counter(len(row) for row in rows if len(row) > 1).most_common(1)[0][0]
            top = [len(row) == width and _is_header(row, expected) for row in rows[:8]]
            # A header has more rows below it than lines above it.
            headed = any(top) and top.index(True) * 2 < len(rows) - 1
            body = rows[top.index(True) :] if headed else rows
            regular = [row for row in body if len(row) == width]
            share = len(regular) / len(body)
            named = bool(given or declared) or any(re.fullmatch(r"column_\d+", n) for n in expected)
            certain = share >= 0.9 and len(regular) > 1 and (headed or named)
            if certain or (
                share > 0.5 and _is_table(regular, delimiter, share, headed or named, needs_labels)
            ):
                name = "tsv" if delimiter == "\t" else "csv"
                about = f"a table with {delimiter!r} between its cells"
                found.append(((headed, share), Guess(name, about, certain, delimiter)))
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def _rows(self, delimiter: str) -> list[list[str]]:
        """Split the lines into cells. Return no rows if none has two cells."""
        lines, dialect = [line + "\n" for line in self._lines], Dialect(delimiter)
        dialect = detect_quoting(lines, dialect, self._reading.quoting) or dialect
        rows = [row for _, row in split_records(iter(lines), dialect, "") if "".join(row).strip()]
        return rows if any(len(row) > 1 for row in rows) else []


def _is_header(row: list[str], expected: Sequence[str]) -> bool:
    usual = sum(is_usual_name(cell, expected) for cell in row)
    return usual > 1 or (usual == 1 and all(re.fullmatch(r"[\w.-]{0,40}", cell) for cell in row))


def _is_table(
    rows: list[list[str]],
    delimiter: str,
    share: float,
    expected: bool,
    needs_labels: Callable[[], bool],
) -> bool:
    """Tell rows of cells from lines of text that happen to have the delimiter equally often."""
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    # Indented text has an empty first column, and a Markdown table an empty first and last one.
    used = [column for column in columns if sum(map(bool, column)) * 2 > len(column)]
    if len(used) < 2 or (delimiter == "|" and not any(columns[0])):
        return False
    spaced = sum(cell.startswith(" ") for row in rows for cell in row[1:]) * 2 >= len(rows)
    if delimiter == "," and all(r[0][-1:].isdigit() and re.match(r"\d{3}\b", r[1]) for r in rows):
        return False  # As in "I paid 1,000".
    labelled = any(map(_holds_labels, used))
    regular = share >= 0.9 and len(rows) > 1
    if regular and (delimiter == "\t" or (labelled and not spaced)):
        return True
    plausible = expected or delimiter == "\t" or labelled or (share >= 0.9 and not spaced)
    return plausible and needs_labels()


def _holds_labels(column: list[str]) -> bool:
    if all(looks_like_number(cell) for cell in column[1:] or column):
        return True
    short = all(len(cell.split()) <= 3 and not cell.endswith(tuple(".!?")) for cell in column)
    return short and len(set(column)) <= 0.7 * len(column)
