"""Write CSV, TSV and JSON Lines, in UTF-8."""

import base64
import datetime
import json
import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from isotrain.data.values import excerpt, looks_like_number
from isotrain.errors import counted

_FORMULA = re.compile(r"[\t\r]|[\s\x00\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_HARMLESS = re.compile(r"[+-][0-9]+(\.[0-9]+)?|[+-]+")


def _spelled(value: object) -> str:
    """Convert a value that JSON has no type for, such as a date, to text."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_spelled).encode


def to_json(value: object) -> str:
    try:
        return _encode(value)
    except (ValueError, TypeError):
        return _encode(_within_json(value))


def _within_json(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, dict):
        return {to_cell(key): _within_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_within_json(item) for item in value]
    return value


def to_cell(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return to_json(value) if isinstance(value, bool | list | tuple | dict) else _spelled(value)


def to_bytes(text: str) -> bytes:
    """Encode as UTF-8. Escape lone surrogates, which JSON can hold but UTF-8 can't."""
    return text.encode("utf-8", "backslashreplace")


class JsonLinesWriter:
    def __init__(self, send: Callable[[bytes], object], names: list[str]) -> None:
        self._send, self._names = send, names

    def write(self, columns: dict[str, list[Any]]) -> None:
        rows = zip(*(columns[name] for name in self._names), strict=True)
        text = "".join(to_json(dict(zip(self._names, row, strict=True))) + "\n" for row in rows)
        # JSON allows these unescaped, but `str.splitlines` and some editors break lines at them.
        for character in "\x85\u2028\u2029":
            text = text.replace(character, f"\\u{ord(character):04x}")
        self._send(to_bytes(text))

    def notes(self) -> list[str]:
        return []


class DelimitedWriter:
    """Copies the input's cells as they are, and keeps those of the `added` columns text."""

    def __init__(
        self,
        send: Callable[[bytes], object],
        names: list[str],
        delimiter: str,
        added: Collection[str],
    ) -> None:
        self._send, self._names = send, names
        self._delimiter, self._added = delimiter, added
        # Python 3.11's csv.writer leaves a lone CR unquoted when lines end in LF.
        self._needs_quotes = re.compile(f'[{delimiter}"\r\n\t;]|^[ \ufeff]').search
        self._marked, self._copied = _Formulas(), _Formulas()
        self._write_rows([map(self._as_given, names)])

    def write(self, columns: dict[str, list[Any]]) -> None:
        cells = (
            map(self._as_text if name in self._added else self._as_given, columns[name])
            for name in self._names
        )
        self._write_rows(zip(*cells, strict=True))

    def notes(self) -> list[str]:
        notes = []
        if self._marked.count:
            notes.append(
                f"{self._marked.describe('prediction')} got an apostrophe in front, so that a "
                "spreadsheet reads it as text. The other formats need none."
            )
        if self._copied.count:
            notes.append(
                f"{self._copied.describe('input cell')} went to the output unchanged. To open it "
                "safely in a spreadsheet, write an .xlsx file, where every cell is text."
            )
        return notes

    def _as_text(self, value: object) -> str:
        if isinstance(value, str) and _is_formula(value):
            self._marked.add(value)
            return "'" + value
        return to_cell(value)

    def _as_given(self, value: object) -> str:
        if isinstance(value, str) and _is_formula(value) and not looks_like_number(value):
            self._copied.add(value)
        return to_cell(value)

    def _write_rows(self, rows: Iterable[Iterable[str]]) -> None:
        lines = (self._delimiter.join(map(self._quoted, row)) or '""' for row in rows)
        self._send(to_bytes("".join(line + "\n" for line in lines)))

    def _quoted(self, cell: str) -> str:
        return '"' + cell.replace('"', '""') + '"' if self._needs_quotes(cell) else cell


@dataclass
class _Formulas:
    count: int = 0
    first: str = ""

    def add(self, cell: str) -> None:
        self.count, self.first = self.count + 1, self.first or excerpt(cell)

    def describe(self, noun: str) -> str:
        return f"{counted(self.count, noun)} that could run as a formula (first: {self.first})"


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not _HARMLESS.fullmatch(cell)
