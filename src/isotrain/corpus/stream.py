"""Where each token of a corpus lies: in which file, and in which page of it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from isotrain.corpus.manifest import PAGE_TOKENS, Manifest
from isotrain.runs.storage import Folder

# A window of `Shuffle` has up to 512 spans, and a span can lie across two pages.
_MOST_PAGES_IN_USE = 1024


@dataclass(frozen=True)
class Page:
    """A range of a file's bytes, which is fetched and checked as a whole."""

    file: Folder
    start: int
    size: int
    checksum: int

    @property
    def key(self) -> str:
        """Its name in the cache, which stays the same when a URL's credential is renewed."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]


class TokenStream:
    """The manifest as workers get it. It takes four bytes for each page, and holds nothing open."""

    def __init__(
        self, manifest: Manifest, files: Sequence[Folder], offsets: Sequence[int] | None = None
    ) -> None:
        """`files` are the shards. `offsets` are the sizes of their headers, if they have any."""
        shards = manifest.shards
        self.dtype, self.page_tokens = np.dtype(manifest.dtype), PAGE_TOKENS
        self._files, self._offsets = list(files), offsets or [0] * len(files)
        self._first_tokens = np.cumsum([0, *(shard.tokens for shard in shards)], dtype=np.int64)
        self._first_pages = np.cumsum([0, *(len(shard.checksums) for shard in shards)])
        self._checksums = np.fromiter((each for s in shards for each in s.checksums), "<u4")
        self.tokens = int(self._first_tokens[-1])
        self.is_remote = any(file.local_path is None for file in files)
        content = hashlib.sha256(manifest.dtype.encode())
        content.update(np.unique(self._first_tokens).astype("<i8").data)
        content.update(self._checksums.data)
        self.content_hash = content.hexdigest()

    @property
    def window_bytes(self) -> int:
        """The most that all workers together have in use at a time."""
        return min(self.tokens, _MOST_PAGES_IN_USE * self.page_tokens) * self.dtype.itemsize

    def locate(self, start: int, stop: int) -> Iterator[tuple[Page, int, int]]:
        """The pages that hold these tokens, each with the range of its bytes that does."""
        width = self.dtype.itemsize
        while start < stop:
            shard = int(self._first_tokens.searchsorted(start, side="right")) - 1
            first, end = self._first_tokens[shard : shard + 2].tolist()
            number, inside = divmod(start - first, self.page_tokens)
            tokens = min(self.page_tokens, end - (start - inside))
            taken = min(stop - start, tokens - inside)
            page = Page(
                self._files[shard],
                self._offsets[shard] + number * self.page_tokens * width,
                tokens * width,
                int(self._checksums[self._first_pages[shard] + number]),
            )
            yield page, inside * width, (inside + taken) * width
            start += taken
