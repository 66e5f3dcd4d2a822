"""Pages of remote corpora on this node's disk, shared by its processes and bounded in size."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from isotrain.corpus.stream import TokenStream
from isotrain.errors import InputError, RunError, gibibytes
from isotrain.system import progress
from isotrain.system.leases import Lease
from isotrain.system.scratch import cache_root

SIZE_VARIABLE = "ISOTRAIN_CORPUS_CACHE_GIB"
_DEFAULT_GIB = 8
_KEPT_SHARE = 0.9
_WAIT_SECONDS = 20


def most_bytes() -> int:
    given = os.environ.get(SIZE_VARIABLE) or _DEFAULT_GIB
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return int(float(given) * 2**30)
    raise InputError(f"{SIZE_VARIABLE} is {given!r}. Set it to a number of GiB, such as 8 or 0.5.")


def size_advice(streams: Iterable[TokenStream]) -> list[str]:
    """For all of a run's training corpora together, since they share the cache."""
    needed = sum(stream.window_bytes for stream in streams if stream.is_remote)
    if not needed or most_bytes() * _KEPT_SHARE >= needed:
        return []
    return [
        f"The remote training data is shuffled over up to {gibibytes(needed)} at a time, and the "
        f"cache holds {gibibytes(most_bytes())}. Training will be slow if a node's share doesn't "
        f"fit, because pages are then fetched again and again. Raise {SIZE_VARIABLE}."
    ]


class PageCache:
    """The pages that were fetched longest ago make room, and may go at any moment."""

    def __init__(self) -> None:
        self.folder, self.most_bytes = cache_root() / "corpus", most_bytes()
        self._lease: Lease | None = None

    def path(self, key: str) -> Path:
        # Only now, because a run on local files has a PageCache too.
        self._lease = self._lease or Lease(self.folder / "pages")
        return self.folder / "pages" / key

    @contextmanager
    def turn_to_fetch(self, key: str) -> Iterator[None]:
        """Wait for whoever is fetching this page. It only saves traffic, so the wait is limited."""
        with ExitStack() as stack:
            with self._errors(), suppress(filelock.Timeout):
                # Keys share locks, so that the lock files are bounded too.
                lock = filelock.FileLock(self.folder / "locks" / key[:3])
                stack.enter_context(lock.acquire(_WAIT_SECONDS, poll_interval=0.01))
            progress.advance()
            yield

    def store(self, key: str, content: bytes) -> None:
        if len(content) > self.most_bytes:
            return
        count, staging = self.folder / "bytes", self.folder / "partial"
        lock = filelock.FileLock(self.folder / "lock")
        # If a frozen process holds the lock, the page is used without being kept.
        with self._errors(), suppress(filelock.Timeout), lock.acquire(_WAIT_SECONDS, 0.005):
            self.path(key).parent.mkdir(exist_ok=True)
            # The count saves a listing for each page. It is raised first, so it is never too low.
            try:
                used = int(count.read_text())
            except (FileNotFoundError, ValueError):
                used = self.most_bytes
            if used + len(content) > self.most_bytes:
                used = self._shrink(int(self.most_bytes * _KEPT_SHARE) - len(content))
            count.write_text(str(used + len(content)))
            staging.write_bytes(content)  # It needs no sync, because every reader checks it.
            staging.replace(self.path(key))

    def _shrink(self, goal: int) -> int:
        """Remove the oldest pages until at most `goal` bytes are left, and return how many are."""
        pages = [(page, page.stat()) for page in (self.folder / "pages").iterdir()]
        used = sum(status.st_size for _, status in pages)
        for page, status in sorted(pages, key=lambda each: each[1].st_mtime_ns):
            if used <= goal:
                break
            page.unlink(missing_ok=True)
            used -= status.st_size
        return used

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Can't keep pages of the corpus in {self.folder}: {error}. Free some space, lower "
                f"{SIZE_VARIABLE}, or set ISOTRAIN_CACHE to another folder."
            ) from error
