"""Shared parts of the readers: size limits, reopenable files, and batching."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from isotrain.config.reading import Reading
from isotrain.data.readers.compression import decompressed
from isotrain.data.table import Table
from isotrain.errors import InputError

MAX_ROW_CHARACTERS = 64_000_000
MAX_NESTING = 100
MAX_COLUMNS = 20_000

Item = TypeVar("Item")


@dataclass(frozen=True)
class DataFile:
    filesystem: Any
    """An fsspec filesystem."""
    path: str
    name: str
    """The name to show in messages."""

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file for reading, and decompress it if it is compressed."""
        try:
            # fsspec's wrapper around a local file would cost a Python call for each line.
            local = self.filesystem.protocol == ("file", "local")
            with (
                Path(self.path).open("rb") if local else self.filesystem.open(self.path) as stream,
                decompressed(stream, self.name) as content,
            ):
                yield content
        except OSError as error:
            raise InputError(f"Can't read {self.name}: {error.strerror or error}.") from None

    @cached_property
    def signature(self) -> bytes:
        """The first bytes, which are kept because opening a remote file is slow."""
        return self.head(64)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def blocks(self) -> Iterator[bytes]:
        with self.open() as stream:
            while block := stream.read(1 << 20):
                yield block


class FileTable(Table):
    """A table read from one file. Its columns and notes are final once it has been opened."""

    optional_columns = False
    """Whether the format lets a row leave a column out."""

    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        self.file = file
        self.name = file.name
        self.columns = []
        self.notes = []
        self.row_count = 0
        self.decisions: dict[str, object] = {}
        """The encoding, header row and other choices that affect the rows and the fingerprint."""
        self._fingerprint: str | None = None

    def note(self, sentence: str) -> None:
        self.notes.append(f"{self.name}: {sentence}")

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            decided = (type(self).__name__, self.columns, sorted(self.decisions.items()))
            digest = hashlib.sha256(ascii(decided).encode())
            for block in self.file.blocks():
                digest.update(block)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def counted_groups(self, rows: Iterable[Item], size: int) -> Iterator[list[Item]]:
        """Yield `rows` in groups. Raise if their number has changed since the file was opened."""
        count = 0
        for group in in_groups(rows, size):
            count += len(group)
            yield group
        if count != self.row_count:
            raise InputError(
                f"{self.name} changed while it was being read: it had {self.row_count:,} rows "
                f"and now has {count:,}. Run again once it is complete."
            )


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def row_too_long(place: str, remedy: str = "Split it into several rows.") -> InputError:
    return InputError(
        f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. {remedy}"
    )


def check_nesting(value: object, place: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = {id(item): item for item in level if isinstance(item, list | dict)}
        if not nested:
            return
        level = [
            inner
            for item in nested.values()
            for inner in (item.values() if isinstance(item, dict) else item)
        ]
    raise nested_too_deep(place)


def nested_too_deep(place: str) -> InputError:
    return InputError(
        f"{place}: the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
    )


def check_column_count(count: int, place: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{place}: there are more columns than the limit of {MAX_COLUMNS:,}. "
            "Each example should be a row, not a column."
        )
