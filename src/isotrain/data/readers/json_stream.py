"""Reading JSON values one at a time from a file of any size."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from isotrain.data.readers import base
from isotrain.data.values import excerpt
from isotrain.errors import InputError

# Files joined with `cat` carry a byte-order mark at each joint.
_NEXT = re.compile(r"[^ \t\n\ufeff]")
_BLOCK = 1 << 18
_LONGEST_TOKEN = 16
"""A value or an error this near the end of the buffer may be due to the cut."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} appears twice in one object")
            seen.add(key)
    return row


class JsonStream:
    def __init__(self, text: IO[str], name: str, *, check: bool) -> None:
        """With `check`, also refuse repeated keys and deep nesting, which is slower."""
        self.line = 1
        self._text, self._name, self._check = text, name, check
        self._buffer, self._at = "", 0
        self._decode = json.JSONDecoder(
            object_pairs_hook=_without_repeats if check else None
        ).raw_decode

    @property
    def place(self) -> str:
        return f"{self._name}, line {self.line}"

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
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
        """The value that starts at the character last peeked at."""
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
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
        buffer, start = self._buffer, self._at
        if self._check and end - start > 2 * base.MAX_NESTING:
            if end - start > base.MAX_ROW_CHARACTERS:
                raise base.row_too_long(self.place)
            if buffer.count("[", start, end) + buffer.count("{", start, end) > base.MAX_NESTING:
                base.check_nesting(value, self.place)
        self.line += buffer.count("\n", start, end)
        self._at = end
        return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """The line and the value of each item of the array that has just been opened."""
        while not self.skip("]"):
            yield self.line, self.value()
            if self.peek() != "]":
                self.expect(",")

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
