"""Several sources as one: their rows, or their tokenised examples, end to end."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.data.cache import Indices, Summary, Tally
from isotrain.data.copies import Hashes
from isotrain.data.readers.combined import resized
from isotrain.data.table import Rows, Table
from isotrain.data.tokens import Tokens


def chained(tables: Sequence[Table]) -> Table:
    return tables[0] if len(tables) == 1 else _Chained(tables)


class _Chained(Table):
    """A column that a table lacks is blank in its rows."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self.name, self.notes = " and ".join(table.name for table in tables), []
        self.columns = list(dict.fromkeys(name for table in tables for name in table.columns))
        self.most_rows = tables[0].most_rows

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        def filled() -> Iterator[Rows]:
            for table in self._tables:
                present = [name for name in names if name in table.columns]
                for rows in table.batches_of(present or table.columns[:1], size):
                    columns = {name: rows.columns.get(name, [None] * len(rows)) for name in names}
                    yield Rows(columns, rows.places)

        return resized(filled(), size)

    def fingerprint(self) -> str:
        return " and ".join(table.fingerprint() for table in self._tables)


def joined(parts: Sequence[Tokens]) -> Tokens:
    return parts[0] if len(parts) == 1 else _Joined(parts)


class _Joined:
    def __init__(self, parts: Sequence[Tokens]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])

    @cached_property
    def summary(self) -> Summary:
        each, tally = [part.summary for part in self._parts], Tally()
        for summary in each:
            tally.merge(summary.tally)
        return replace(
            each[0],
            examples=len(self),
            rows_used=sum(summary.rows_used for summary in each),
            tokens=sum(summary.tokens for summary in each),
            weight=sum(summary.weight for summary in each),
            highest_token=max(summary.highest_token for summary in each),
            tally=tally,
            content_hash=hashlib.sha256("".join(s.content_hash for s in each).encode()).hexdigest(),
        )

    @property
    def input_hashes(self) -> Hashes:
        return np.concatenate([part.input_hashes for part in self._parts])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def lengths(self, rows: Indices) -> Indices:
        return self._gather(rows, np.int64, lambda part, own: part.lengths(own))

    def target_counts(self, rows: Indices) -> NDArray[np.float64]:
        return self._gather(rows, np.float64, lambda part, own: part.target_counts(own))

    def read(self, rows: Indices) -> list[dict[str, Any]]:
        return list(self._gather(rows, object, lambda part, own: part.read(own)))

    def used_tokens(self) -> set[int]:
        return set().union(*(part.used_tokens() for part in self._parts))

    def _gather(
        self, rows: Indices, dtype: type, get: Callable[[Tokens, Indices], Any]
    ) -> NDArray[Any]:
        values: NDArray[Any] = np.empty(len(rows), dtype)
        for part, places, own in self._by_part(rows):
            values[places] = get(part, own)
        return values

    def _by_part(self, rows: Indices) -> Iterator[tuple[Tokens, Indices, Indices]]:
        """Each part that has some of `rows`, with their places in `rows` and in the part."""
        numbers = np.searchsorted(self._starts, rows, side="right") - 1
        for number in np.unique(numbers).tolist():
            places = np.flatnonzero(numbers == number)
            yield self._parts[number], places, rows[places] - self._starts[number]


class FullBlocks:
    """Running text in blocks, with the short last one filled up from the start of the text.

    In a mixture, a source's share of the rows is then exactly its share of the tokens.
    """

    def __init__(self, blocks: Tokens, size: int) -> None:
        self.blocks, self.size = blocks, size
        self.input_hashes = blocks.input_hashes
        self.summary = replace(blocks.summary, tokens=len(blocks) * size)

    def __len__(self) -> int:
        return len(self.blocks)

    def lengths(self, rows: Indices) -> Indices:
        return np.full(len(rows), self.size)

    def target_counts(self, rows: Indices) -> NDArray[np.float64]:
        return np.full(len(rows), self.size - 1.0)

    def read(self, rows: Indices) -> list[dict[str, Any]]:
        return [self._filled(block) for block in self.blocks.read(rows)]

    def used_tokens(self) -> set[int]:
        return self.blocks.used_tokens()

    def _filled(self, block: dict[str, Any]) -> dict[str, Any]:
        if not (missing := self.size - len(block["input_ids"])):
            return block
        start = self.blocks.read(np.zeros(1, np.int64))[0]["input_ids"]
        ids = np.concatenate([block["input_ids"], np.resize(start, missing)])
        return block | {"input_ids": ids, "weight": self.size - 1.0}
