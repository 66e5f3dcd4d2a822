"""Shared parts of the readers: size limits, reopenable files, and batching."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from isotrain.config.reading import Reading
from isotrain.data.fetching import SpooledFile
from isotrain.data.readers.compression import decompressed
from isotrain.data.spool import Spool
from isotrain.data.stamps import Stamp, stamp_of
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
    listed: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """Its entry in the listing of a remote folder."""
    spool: Spool | None = field(default=None, compare=False, repr=False)
    """Without one, each pass reads the file itself."""
    one_pass: bool = field(default=False, compare=False)
    """Whether its reader may leave the checks to the pass that uses the rows."""

    @cached_property
    def stamp(self) -> Stamp:
        with self._errors():
            return stamp_of(self.filesystem, self.path, self.listed)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file for reading, and decompress it if it is compressed."""
        with self._errors(), self._stored() as stream, decompressed(stream, self.name) as content:
            yield content

    def digest(self) -> str:
        """A hash of the file's bytes."""
        if self.spool is not None:
            with self._errors():
                return self._spooled(self.spool).digest(self.spool)
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block)
        return digest.hexdigest()

    def _stored(self) -> IO[bytes]:
        if self.spool is not None:
            return self._spooled(self.spool).open(self.spool)
        # fsspec's wrapper around a local file would cost a Python call for each line.
        local = self.filesystem.protocol == ("file", "local")
        return Path(self.path).open("rb") if local else self.filesystem.open(self.path)

    def _spooled(self, spool: Spool) -> SpooledFile:
        return spool.file(self.filesystem, self.path, self.name, self.stamp)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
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
    """A table read from one file. Opening it checks every row, unless it is a `StreamedTable`."""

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

    def note(self, sentence: str) -> None:
        self.notes.append(f"{self.name}: {sentence}")

    @cached_property
    def content_hash(self) -> str:
        return self.file.digest()

    def fingerprint(self) -> str:
        decided = (type(self).__name__, self.columns, sorted(self.decisions.items()))
        return hashlib.sha256(f"{decided!a} {self.content_hash}".encode()).hexdigest()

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
