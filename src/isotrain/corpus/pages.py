"""Read from pages that have passed their checksum, on a local disk or through the page cache."""

import os
import socket
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isotrain.corpus.page_cache import PageCache
from isotrain.corpus.stream import Page
from isotrain.errors import InputError, IsotrainError
from isotrain.runs.retrying import retried
from isotrain.runs.storage import READS_AT_ONCE, Folder
from isotrain.system import progress
from isotrain.system.files import reading

_CHECKS_REMEMBERED = 16_384


class PageReader:
    """One process's reader. It keeps no page in memory and no file open."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._cache = PageCache()
        self._checked: OrderedDict[Page, tuple[int, ...]] = OrderedDict()
        """The state of the file in which each page last passed its checksum."""
        self._wanted: OrderedDict[Page, None] = OrderedDict()
        self._threads = 0
        self._lock = threading.Lock()

    def read(self, page: Page, start: int, stop: int) -> bytes:
        """A range of the page's bytes."""
        try:
            if (path := page.file.local_path) is None:
                return self._read_remote(page, start, stop)
            with reading(page.file):
                content = retried(lambda: self._read_checked(page, path, page.start, start, stop))
        except FileNotFoundError:
            raise InputError(
                f"{socket.gethostname()} can't find the shard {page.file}. Every worker reads the "
                "corpus itself, so keep it in a folder that all nodes share, or at a URL."
            ) from None
        if content is None:
            raise _damaged(page)
        return content

    def fetch_ahead(self, pages: Iterable[Page]) -> None:
        """Have threads bring remote pages into the cache, in this order."""
        for page in dict.fromkeys(pages):
            if page.file.local_path is not None or self._cache.path(page.key).exists():
                continue
            with self._lock:
                # More would push each other out of the cache before they were read.
                if (len(self._wanted) + self._threads + 1) * page.size > self._cache.most_bytes / 2:
                    return
                self._wanted[page] = None
                if self._threads < READS_AT_ONCE:
                    self._threads += 1
                    # An executor's threads would hold up the exit for as long as they retry.
                    threading.Thread(target=self._fetch_wanted, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._wanted.clear()

    def _fetch_wanted(self) -> None:
        while page := self._next_wanted():
            # If the error lasts, the step that needs this page meets it too, and reports it.
            with suppress(IsotrainError, OSError), self._cache.turn_to_fetch(page.key):
                if not self._cache.path(page.key).exists():
                    self._fetch(page)

    def _next_wanted(self) -> Page | None:
        with self._lock:
            if self._wanted:
                return self._wanted.popitem(last=False)[0]
            self._threads -= 1
            return None

    def _read_remote(self, page: Page, start: int, stop: int) -> bytes:
        key = page.key

        def from_cache() -> bytes | None:
            try:
                return self._read_checked(page, self._cache.path(key), 0, start, stop)
            except OSError:
                return None

        if content := from_cache():
            return content
        with self._cache.turn_to_fetch(key):
            return from_cache() or self._fetch(page)[start:stop]

    def _fetch(self, page: Page) -> bytes:
        content = read_range(page.file, page.start, page.start + page.size)
        if zlib.crc32(content) != page.checksum:
            raise _damaged(page)
        self._cache.store(page.key, content)
        return content

    def _read_checked(
        self, page: Page, path: Path, offset: int, start: int, stop: int
    ) -> bytes | None:
        """None if the page at `offset` fails its checksum. A changed file is checked again."""
        with path.open("rb", buffering=0) as file:
            content = os.pread(file.fileno(), stop - start, offset + start)
            status = os.fstat(file.fileno())
            state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if self._checked.get(page) == state and len(content) == stop - start:
                return content
            whole = os.pread(file.fileno(), page.size, offset)
        progress.advance()
        if len(whole) != page.size or zlib.crc32(whole) != page.checksum:
            return None
        self._checked[page] = state
        if len(self._checked) > _CHECKS_REMEMBERED:
            self._checked.popitem(last=False)
        return whole[start:stop]


def read_range(file: Folder, start: int, stop: int) -> bytes:
    """Bytes that the file is known to have."""
    content = file.read("", start, stop)
    if len(content) > stop - start:
        raise InputError(
            f"The server of {file} sends the whole file when it is asked for a part. Use a server "
            "that supports range requests, or download the corpus."
        )
    return content if len(content) == stop - start else file.read_exactly("", start, stop)


def _damaged(page: Page) -> InputError:
    return InputError(
        f"The shard {page.file} is damaged or has changed: bytes {page.start:,} to "
        f"{page.start + page.size:,} don't match their checksum. Restore the file, or prepare the "
        "corpus again."
    )
