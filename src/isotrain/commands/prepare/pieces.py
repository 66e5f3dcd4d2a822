"""Cut rows into pieces, and share groups of files between workers."""

import copy
import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from isotrain.data.listing import SourceFile
from isotrain.data.table import Rows

FEWEST_CHARACTERS, MOST_CHARACTERS = 1 << 22, 1 << 25
_PIECES_WANTED = 256
_ROW_COST, _FILE_COST = 64, 1 << 14
"""A row or a file counts as this much longer than it is, so that empty ones fill a piece too."""
_MOST_LANES = 32
"""Each lane reads the whole group, so with more the reading would outweigh the tokenising."""
_MOST_COMPRESSION = 8


@dataclass(frozen=True)
class Piece:
    """Consecutive rows. Its name has a hash of them, so no other rows ever get the same file."""

    number: int
    name: str
    receipt: str
    """The name of its receipt, which also depends on where the rows are, as the tally does."""
    batches: list[Rows]


class Cutter:
    def __init__(self, group: int, size: int, encoding_key: str) -> None:
        self.receipts: list[str] = []
        self._group, self._size, self._key = group, size, encoding_key
        self._batches: list[Rows] = []
        self._texts: list[str] = []
        self._room = size

    def copy(self) -> "Cutter":
        other = copy.copy(self)
        other.receipts, other._batches = [*self.receipts], [*self._batches]
        other._texts = [*self._texts]
        return other

    def add(self, rows: Rows) -> Iterator[Piece]:
        """Yield the pieces that these rows complete."""
        if "text" in rows.columns:
            texts = rows.texts("text")
        else:
            texts = list(map(ascii, zip(*rows.columns.values(), strict=True)))
        start = 0
        for end, text in enumerate(texts, 1):
            self._room -= len(text) + _ROW_COST
            if self._room <= 0:
                self._batches.append(rows.take(range(start, end)))
                self._texts += texts[start:end]
                yield from self.close()
                start = end
        if start < len(rows):
            self._batches.append(rows.take(range(start, len(rows))) if start else rows)
            self._texts += texts[start:]

    def close(self) -> Iterator[Piece]:
        """Yield the rows that are waiting, if there are any."""
        if not self._batches:
            return
        content, places = hashlib.sha256(self._key.encode()), 0
        for text in self._texts:
            content.update(text.encode() + b"\xff")  # UTF-8 never has this byte.
        for rows in self._batches:
            places = zlib.crc32("".join(rows.places).encode(errors="replace"), places)
        number = len(self.receipts)
        name = f"{self._group:05}-{number:05}-{content.hexdigest()[:16]}"
        piece = Piece(number, name, f"{name}.{places:08x}", self._batches)
        self.receipts.append(piece.receipt)
        self._batches, self._texts, self._room = [], [], self._size
        yield piece


@dataclass(frozen=True)
class Lane:
    """One worker's part of a group: it reads all of the rows, and tokenises every n-th piece.

    A compressed file can't be entered in the middle, and reading costs far less than tokenising.
    """

    group: int
    files: Sequence[SourceFile]
    first: int
    stride: int


def piece_size(files: Sequence[SourceFile]) -> int:
    """Small pieces keep all cores busy on little data, and large ones keep the manifest short."""
    share = sum(file.stamp.size or 0 for file in files) // _PIECES_WANTED
    # A power of two seldom changes when a file is repaired, so finished pieces stay valid.
    return min(max(1 << share.bit_length() >> 1, FEWEST_CHARACTERS), MOST_CHARACTERS)


def group_files(files: Sequence[SourceFile], size: int) -> list[list[SourceFile]]:
    """Join small files, so that they don't each get a shard."""
    groups: list[list[SourceFile]] = []
    room = 0
    for file in files:
        if room <= 0:
            groups.append([])
            room = size
        groups[-1].append(file)
        room -= _weight(file, size)
    return groups


def plan_lanes(groups: Sequence[Sequence[SourceFile]], size: int, workers: int) -> list[Lane]:
    """The largest groups go first. One is shared only if other workers would wait for it."""
    weights = [sum(_weight(file, size) for file in files) for files in groups]
    left = total = sum(weights)
    lanes = []
    for group in sorted(range(len(groups)), key=lambda group: -weights[group]):
        weight, fair_share = weights[group], max(left, total / 4) / workers
        most_pieces = math.ceil(weight * _MOST_COMPRESSION / size)
        count = min(math.ceil(weight / fair_share - 0.1), workers, most_pieces, _MOST_LANES) or 1
        lanes += [Lane(group, groups[group], first, count) for first in range(count)]
        left -= weight
    return lanes


def _weight(file: SourceFile, size: int) -> int:
    return _FILE_COST + (size if file.stamp.size is None else file.stamp.size)
