"""A corpus's stream of tokens, cut into the blocks that a language model trains on."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.corpus.pages import PageReader
from isotrain.corpus.stream import Page, TokenStream
from isotrain.data.cache import Indices, Summary, Tally
from isotrain.data.copies import Hashes
from isotrain.errors import InputError, counted
from isotrain.runs.checkpoints import digest

_MOST_PAGES_SHUFFLED_WHOLE = 256


@dataclass
class Blocks:
    """Implements `Tokens`. A copy in another process opens the shards by itself."""

    stream: TokenStream
    size: int
    start: int
    stop: int
    """The blocks cover the stream's tokens from `start` to `stop`. The last may be short."""
    name: str
    documents: int
    highest_token: int
    tally: Tally
    _reader: PageReader | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # A single leftover token is dropped: there is nothing to predict it from.
        self.stop -= (self.stop - self.start) % self.size == 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def __len__(self) -> int:
        return -(-(self.stop - self.start) // self.size)

    @cached_property
    def summary(self) -> Summary:
        tokens = self.stop - self.start
        return Summary(
            examples=len(self),
            rows_used=self.documents,
            tokens=tokens,
            weight=float(tokens - len(self)),
            highest_token=self.highest_token,
            tally=self.tally,
            content_hash=digest([self.stream.content_hash, self.size, self.start, self.stop]),
            dtypes={"input_ids": "<i4"},
            file_bytes={},
            source=self.name,
        )

    @property
    def input_hashes(self) -> Hashes:
        return np.empty(0, np.uint64)

    @property
    def span_rows(self) -> int | None:
        """For `Shuffle`. A small corpus has none, so that it trains just as its raw files do."""
        page = self.stream.page_tokens
        small = self.stop - self.start <= _MOST_PAGES_SHUFFLED_WHOLE * page
        return None if small else max(1, page // self.size)

    @property
    def is_remote(self) -> bool:
        """Whether `fetch_ahead` has anything to do."""
        return self.stream.is_remote

    def lengths(self, rows: Indices) -> Indices:
        return np.minimum(self.size, self.stop - self.start - rows * self.size)

    def target_counts(self, rows: Indices) -> NDArray[np.float64]:
        return (self.lengths(rows) - 1).astype(np.float64)

    def read(self, rows: Indices) -> list[dict[str, Any]]:
        pages, examples = self._pages(), []
        for row in rows:
            content = b"".join(pages.read(*part) for part in self._locate(int(row)))
            ids = np.frombuffer(content, self.stream.dtype).astype(np.int32)
            examples.append({"input_ids": ids, "weight": np.float64(len(ids) - 1)})
        return examples

    def used_tokens(self) -> set[int]:
        """Every id that may occur. Only reading the whole corpus could tell which do."""
        return set(range(self.highest_token + 1))

    def split(self, fraction: float) -> tuple["Blocks", "Blocks"]:
        """Hold out about `fraction` of the blocks, and at least one, at the end."""
        if len(self) < 2:
            raise InputError(
                f"{self.name} makes {counted(len(self), 'block')} of {self.size:,} tokens, which "
                "is too few to hold some out. Lower --max-length, or give --eval-data."
            )
        held = min(max(1, round(len(self) * fraction)), len(self) - 1)
        cut = self.start + (len(self) - held) * self.size
        documents = round(self.documents * held / len(self))  # An estimate: they aren't indexed.
        head = replace(self, stop=cut, documents=self.documents - documents)
        return head, replace(self, start=cut, documents=documents, tally=Tally())

    def fetch_ahead(self, rows: Indices) -> None:
        """Begin to fetch the pages of these rows, and return at once."""
        if self.is_remote:
            self._pages().fetch_ahead(page for row in rows for page, _, _ in self._locate(int(row)))

    def close(self) -> None:
        """Stop fetching ahead. The blocks can still be read."""
        if self._reader is not None:
            self._pages().close()

    def _locate(self, row: int) -> Iterator[tuple[Page, int, int]]:
        if not 0 <= row < len(self):
            raise IndexError(f"{self.name} has no block {row}")
        start = self.start + row * self.size
        return self.stream.locate(start, min(start + self.size, self.stop))

    def _pages(self) -> PageReader:
        # A forked process has none of the reader's threads, and one of them may hold its lock.
        if self._reader is None or self._reader.pid != os.getpid():
            self._reader = PageReader()
        return self._reader
