"""Detect cells in single quotes, and quotes that are escaped with a backslash."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from isotrain.data.readers.csv_records import Dialect, split_records
from isotrain.data.readers.header import Record


def unusual_dialects(standard: Dialect, quoting: str | None) -> list[Dialect]:
    """Return the forms of `standard` that --quoting allows, with the likelier ones first."""
    backslash = [replace(standard, backslash=True)]
    single = [replace(standard, quote="'"), replace(standard, quote="'", backslash=True)]
    return {None: backslash + single, "backslash": backslash, "single": single}.get(quoting, [])


def detect_quoting(lines: Sequence[str], standard: Dialect, quoting: str | None) -> Dialect | None:
    """Return the unusual dialect that the first `lines` of a file show, if they show one."""
    lines = [line.rstrip(" \r\n") + "\n" for line in lines]
    text = "".join(lines)
    splits = [
        (dialect, _split(lines, dialect))
        for dialect in unusual_dialects(standard, quoting)
        if "\\" * dialect.backslash + dialect.quote in text
    ]
    usual = _split(lines, standard) if splits else _Split([], 0)
    for dialect, split in sorted(splits, key=lambda pair: pair[1].flaws):
        if not split.rows or split.flaws * 10 > len(split.rows):
            continue
        if quoting or (dialect.quote == '"' and usual.flaws and not split.flaws):
            return dialect
        if dialect.quote == "'" and _shows_single_quotes(text, split, usual, dialect):
            return dialect
    return None


def sign_of(dialect: Dialect) -> re.Pattern[str]:
    """Match a line that only `dialect` can split: a mere 'Hello' may be quoted speech."""
    if dialect.quote == '"':
        return re.compile(r'\\"')
    mark, escaped = re.escape(dialect.delimiter), r"\\.|" * dialect.backslash
    cell = rf"'(?:{escaped}[^'{mark}]|'')*+{mark}(?:{escaped}[^']|'')*+'"
    return re.compile(rf"(?:^|{mark}) *{cell}(?:{mark}|\s*$)")


def name_of(dialect: Dialect) -> str:
    """Return the value of --quoting that selects a dialect with quotes."""
    return "single" if dialect.quote == "'" else "backslash" if dialect.backslash else "standard"


def describe(dialect: Dialect) -> str:
    ways = ["cells are in single quotes"] * (dialect.quote == "'")
    return " and ".join(ways + ["a backslash escapes a quote"] * dialect.backslash)


class _Split(NamedTuple):
    rows: list[list[str]]
    """The rows that have the usual width."""
    flaws: int
    """The number of other rows below any title, and of rows with a stray quote."""


def _split(lines: Sequence[str], dialect: Dialect) -> _Split:
    strays: list[Record] = []
    records = list(split_records(iter(lines), dialect, "", strays.append))
    # A long sample may end inside a cell that spans lines.
    if strays and len(lines) > 100 and strays[0][0] > len(lines) / 2:
        records, strays = [record for record in records if record[0] < strays[0][0]], []
    rows = [cells for _, cells in records if "".join(cells).strip()]
    if not rows:
        return _Split([], 0)
    widths = [len(cells) for cells in rows]
    width = Counter(reversed(widths)).most_common(1)[0][0]
    # A title is narrower than the table.
    start = next(i for i, found in enumerate(widths) if found >= width)
    regular = [cells for cells in rows[start:] if len(cells) == width]
    return _Split(regular, len(strays) + len(rows) - start - len(regular))


def _shows_single_quotes(text: str, split: _Split, usual: _Split, dialect: Dialect) -> bool:
    """Tell quoting from apostrophes and quoted speech, which ordinary files have too."""
    width = len(split.rows[0])
    if width == 1:
        return False
    mark = re.escape(dialect.delimiter)
    inside = r"(?:[^'\\]|''|\\.)*+" if dialect.backslash else r"(?:[^']|'')*+"
    cell = rf"(?<![^{mark}\n]){' *' * dialect.spaced}'({inside})'(?![^{mark}\n])"
    quoted = re.findall(cell, text)
    encloses = any(dialect.delimiter in found or "\n" in found for found in quoted)
    if len(usual.rows[0]) != width or (encloses and usual.flaws > split.flaws):
        return encloses
    if split.flaws or re.search(rf'(^|[{mark}\n])"[^\n]*""', re.sub(cell, "", text)):
        return False
    every_row = len(quoted) >= len(usual.rows) > 1 and any(
        all(len(row[i]) > 1 and row[i][0] == row[i][-1] == "'" for row in usual.rows)
        for i in range(width)
    )
    # A program that quotes cells quotes every one that has an apostrophe.
    escaped = any(re.search(r"[^']''|\\'.", found) for found in quoted)
    return every_row or (escaped and "'" not in re.sub(cell, "", text))
