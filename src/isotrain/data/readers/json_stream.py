"""Feed Python's JSON decoder one value at a time, with line numbers, from a file of any size."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from isotrain.data.readers import base
from isotrain.data.values import excerpt
from isotrain.errors import InputError

# Files joined with `cat` may have a byte-order mark between values.
_NEXT = re.compile(r"[^ \t\n\ufeff]")
_BLOCK = 1 << 18
_LONGEST_TOKEN = 16
"""A value or an error this close to the end of the buffer may be a token that was cut short."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} appears twice in one object")
    return row


class JsonStream:
    def __init__(self, text: IO[str], name: str, *, check: bool) -> None:
        """With `check`, also refuse repeated keys and deep nesting, which is slower."""
        self.line = 1
        self._text, self._name, self._check = text, name, check
        self._buffer, self._at = "", 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats if check else None)

    @property
    def place(self) -> str:
        return f"{self._name}, line {self.line}"

    def whole_lines(self) -> Iterator[tuple[int, Any]]:
        """Yield the number and value of each line, for as long as the file is plain JSON Lines.

        The first line that is anything else is left to the slower methods, which read or refuse it.
        """
        while (line := self._text.readline(_BLOCK)).startswith("{") and line.endswith("}\n"):
            try:
                value = self._decoder.decode(line)
            except (ValueError, RecursionError):
                break
            self._check_limits(value, line)
            yield self.line, value
            self.line += 1
        self._buffer = line

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            found = _NEXT.search(self._buffer, self._at)
            end = found.start() if found else len(self._buffer)
            self.line += self._buffer.count("\n", self._at, end)
            self._at = end
            if found:
                return found[0]
            if not self._refill():
                return ""

    def skip(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def expect(self, character: str) -> None:
        if not self.skip(character):
            raise self._invalid(f"expected {character!r}", self._at)

    def value(self) -> Any:
        """Read the next value. Call `peek` first, to skip the white space before it."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._buffer) - _LONGEST_TOKEN
                if (near_end or error.msg.startswith("Unterminated")) and self._refill():
                    continue
                raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise base.nested_too_deep(self.place) from None
            except ValueError as error:
                raise InputError(f"{self.place}: {error}. Correct that row.") from None
            if end <= len(self._buffer) - _LONGEST_TOKEN or not self._refill():
                break
        source = self._buffer[self._at : end]
        self._check_limits(value, source)
        self.line += source.count("\n")
        self._at = end
        return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """Yield the line number and value of each array item. Call this after reading the "["."""
        while not self.skip("]"):
            yield self.line, self.value()
            if self.peek() != "]":
                self.expect(",")

    def _check_limits(self, value: Any, source: str) -> None:
        if self._check and len(source) > 2 * base.MAX_NESTING:
            if len(source) > base.MAX_ROW_CHARACTERS:
                raise base.row_too_long(self.place)
            if source.count("[") + source.count("{") > base.MAX_NESTING:
                base.check_nesting(value, self.place)

    def _refill(self) -> bool:
        waiting = len(self._buffer) - self._at
        if waiting > base.MAX_ROW_CHARACTERS + _LONGEST_TOKEN:
            raise base.row_too_long(self.place)
        # Doubling keeps the time linear when one long value is parsed again and again.
        more = self._text.read(max(_BLOCK, waiting))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, position: int) -> InputError:
        rest = self._buffer[self._at : self._at + 80]
        if not self._buffer[position:].strip():
            cause = "the file ends too soon"
        elif rest.startswith("```"):
            cause = "a Markdown code fence"
        elif rest.startswith(("//", "/*", "#")):
            cause = "JSON has no comments"
        line = self.line + self._buffer.count("\n", self._at, position)
        later = f", on line {line}" if line != self.line else ""
        return InputError(
            f"{self.place}: this is not valid JSON ({cause}{later}): "
            f"{excerpt(rest.splitlines()[0] if rest else '')}. Correct or remove it."
        )
