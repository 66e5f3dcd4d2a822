"""Write CSV, TSV and JSON Lines, in UTF-8."""

import base64
import datetime
import json
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

_FORMULA = re.compile(r"[\t\r]|[\s\x00\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")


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


class DelimitedWriter:
    def __init__(
        self,
        send: Callable[[bytes], object],
        names: list[str],
        delimiter: str,
        generated: Collection[str],
    ) -> None:
        self._send, self._names = send, names
        self._delimiter, self._generated = delimiter, generated
        # Python 3.11's csv.writer leaves a lone CR unquoted when lines end in LF.
        self._needs_quotes = re.compile(f'[{delimiter}"\r\n\t;]|^[ \ufeff]').search
        self._write_rows([names])

    def write(self, columns: dict[str, list[Any]]) -> None:
        cells = (
            map(_inert if name in self._generated else to_cell, columns[name])
            for name in self._names
        )
        self._write_rows(zip(*cells, strict=True))

    def _write_rows(self, rows: Iterable[Iterable[str]]) -> None:
        lines = (self._delimiter.join(map(self._quoted, row)) or '""' for row in rows)
        self._send(to_bytes("".join(line + "\n" for line in lines)))

    def _quoted(self, cell: str) -> str:
        return '"' + cell.replace('"', '""') + '"' if self._needs_quotes(cell) else cell


def _inert(value: object) -> str:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value):
        return "'" + value
    return to_cell(value)
