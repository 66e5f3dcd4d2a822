"""Convert a cell to the text or the number that a task needs."""

import math
import re
import unicodedata
from decimal import Decimal
from numbers import Real

from isotrain.errors import InputError


def _number_pattern(mark: str, grouping: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?:[{grouping} ']\d{{3}})+"
    lakhs = rf"[1-9]\d?(?:[{grouping}]\d\d)+[{grouping}]\d{{3}}"
    whole = rf"\d+|{thousands}|{lakhs}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


_PATTERNS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
_TO_PLAIN = {
    "point": str.maketrans("", "", ", '"),
    "comma": str.maketrans(",", ".", ". '"),
}
_LONGEST_NUMBER = 400
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,20}(?:\.[0-9]{1,20})?")


def is_blank(value: object) -> bool:
    """True for None, NaN and white space. The strings "NA", "null" and "nan" are not blank."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, place: str, column: str) -> str:
    if isinstance(value, str):
        if not value.isascii():
            _check_unicode(value, place, column)
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise InputError(
                f"{place}: column {column!r} holds bytes that are not UTF-8 text. "
                "Choose a column of text."
            ) from None
    if isinstance(value, list | tuple | set | dict):
        kind = "an object" if isinstance(value, dict) else "a list"
        raise InputError(
            f"{place}: column {column!r} holds {kind}, {excerpt(value)}, where text is needed. "
            "Choose another column, or flatten this one."
        )
    return str(value)


def looks_like_number(value: object) -> bool:
    """True if a cell is a finite number, with either a decimal point or a decimal comma."""
    if isinstance(value, str):
        return bool(_PLAIN_NUMBER.fullmatch(value) or _readings(value))
    return _native_number(value) is not None


def excerpt(value: object) -> str:
    """The start of a value, quoted for a message."""
    shown = repr(value[:80] if isinstance(value, str) else value)
    return shown if len(shown) <= 70 else shown[:67] + "..."


class NumberReader:
    """Reads a column of numbers. `observe` all cells first, to learn the decimal mark."""

    def __init__(self, decimal: str | None = None) -> None:
        self._given = {".": "point", ",": "comma"}.get(decimal or "", decimal)
        self._examples: dict[str, str] = {}
        """For each decimal mark, a value that can be read with that mark only."""
        self._points_group = False

    def observe(self, value: object) -> None:
        if not isinstance(value, str) or ("." not in value and "," not in value):
            return
        readings = _readings(value)
        if len(readings) == 1:
            (mark,) = readings
            self._examples.setdefault(mark, value)
            self._points_group |= mark == "comma" and "." in value

    def read(self, value: object, place: str, column: str) -> float:
        if not isinstance(value, str):
            if (number := _native_number(value)) is not None:
                return number
        elif readings := _readings(value):
            return self._choose(readings, f"{place}: column {column!r} holds {excerpt(value)}")
        found = "is empty" if value is None or value == "" else f"holds {excerpt(value)}"
        raise InputError(
            f"{place}: column {column!r} {found}, where a finite number is needed. "
            "Correct or remove that row."
        )

    def _choose(self, readings: dict[str, float], found: str) -> float:
        if self._given:
            if self._given not in readings:
                raise InputError(
                    f"{found}, which is not a number with --decimal {self._given}. "
                    "Correct the value or the option."
                )
            return readings[self._given]
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        # Only ambiguous values, such as 1,234 and 1.234, get this far.
        has_point = abs(readings["point"]) < abs(readings["comma"])
        marks = set(self._examples)
        if marks == {"point"} or (has_point and not marks):
            return readings["point"]
        if marks == {"comma"} and (self._points_group or not has_point):
            return readings["comma"]
        raise InputError(
            f"{found}, which may be {readings['point']:g} or {readings['comma']:g}. "
            "Give --decimal point for the first, or --decimal comma for the second."
        )


def _readings(text: str) -> dict[str, float]:
    """Map each decimal mark with which `text` is a finite number to that number."""
    if len(text) > _LONGEST_NUMBER:
        return {}
    if not text.isascii():
        if any(char.isdigit() and not char.isdecimal() for char in text):
            return {}  # NFKC would turn ten squared into 102.
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    text = text.strip()
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").rstrip()
    readings = {
        mark: float(text.translate(_TO_PLAIN[mark])) / scale
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(text)
    }
    return {mark: number for mark, number in readings.items() if math.isfinite(number)}


def _native_number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return None
    try:
        number = float(value)
    except (OverflowError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _check_unicode(text: str, place: str, column: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: column {column!r} holds {text[error.start]!a}, half of a character (a lone "
            "surrogate). This happens when text is cut inside an emoji. Remove it from that row."
        ) from None
