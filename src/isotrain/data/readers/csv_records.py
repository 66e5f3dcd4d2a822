"""Split delimited text into rows, without letting a stray quote swallow the rows after it."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from isotrain.data.readers import base
from isotrain.data.readers.header import Record

DELIMITERS = ",\t;|"
NO_DELIMITER = "\udfff"
"""The delimiter for a single column. It never matches: decoded text has no lone surrogates."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False
    """Whether a space follows each delimiter."""
    quote: str = '"'
    backslash: bool = False
    """Whether a backslash escapes a quote or another backslash."""


def split_records(
    lines: Iterator[str],
    dialect: Dialect,
    name: str,
    on_stray: Callable[[Record], None] = lambda record: None,
    on_multiline: Callable[[Record, list[str]], None] = lambda record, lines: None,
) -> Iterator[Record]:
    """Yield rows of standard CSV. A line with invalid quoting becomes one row, quotes included."""
    # The field size limit applies to the whole process, so never lower it.
    limit = base.MAX_ROW_CHARACTERS
    csv.field_size_limit(max(csv.field_size_limit(), limit + 1))
    held: list[str] = []
    again: deque[str] = deque()
    number, reread = 1, 0

    def feed() -> Iterator[str]:
        while again:
            held.append(again.popleft())
            yield held[-1]
        size = 0
        for line in lines:
            size = size + len(line) if held else len(line)
            if size > limit:
                raise base.row_too_long(
                    f"{name}, line {number}", "If it opens a quote by mistake, give --quoting none."
                )
            held.append(line)
            yield line

    # The csv module drops every backslash, so double those that escape nothing, as in C:\data.
    escape = re.compile(rf"(\\[\\\"'{re.escape(dialect.delimiter)}])|\\")

    while True:
        reader = csv.reader(
            (escape.sub(lambda m: m[1] or r"\\", s) for s in feed())
            if dialect.backslash
            else feed(),
            delimiter=dialect.delimiter,
            quotechar=dialect.quote,
            escapechar="\\" if dialect.backslash else None,
            quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
            skipinitialspace=dialect.spaced,
            strict=True,
        )
        try:
            for cells in reader:
                record = number, cells
                if len(held) > 1:
                    on_multiline(record, held)
                number += len(held)
                held.clear()
                yield record
        except csv.Error:
            # Limit the retries: they take quadratic time if every line has an unclosed quote.
            reread += len(held) - 1
            alone = 1 if reread < 10 * (number + len(held)) else len(held)
            again.extendleft(reversed(held[alone:]))
            for line in held[:alone]:
                record = number, split_alone(line, dialect)
                number += 1
                on_stray(record)
                yield record
            held.clear()
        else:
            return


def split_alone(line: str, dialect: Dialect) -> list[str]:
    """Split one line into cells. Quotes that don't enclose a whole cell are part of its text."""
    mark, q = re.escape(dialect.delimiter), dialect.quote
    cell = re.compile(
        (" *" if dialect.spaced else "")
        + rf"(?:{q}((?:[^{q}]++|{q}{q})*+){q} *?|{q}((?:[^{q}\\]++|\\.)*+){q}|([^{mark}]*))"
        + rf"({mark}|\Z)"
    )
    cells = []
    for match in cell.finditer(line.rstrip("\r\n")):
        doubled, backslashed, plain, end = match.groups()
        if doubled is not None:
            plain = doubled.replace(q + q, q)
        elif backslashed is not None:
            plain = re.sub(rf"\\([{q}\\])", r"\1", backslashed)
        cells.append(plain)
        if not end:
            break
    return cells
