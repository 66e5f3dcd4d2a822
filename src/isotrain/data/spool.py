"""Fetch each byte of a file once, however many passes the readers make over it.

What one pass fetches is kept on the local disk for the later ones. The last pass keeps nothing, so
a file that is read in one pass is not copied.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from isotrain.data.fetching import Scratch, SpooledFile
from isotrain.data.stamps import Stamp


class MisjudgedError(Exception):
    """A late row disproved what was decided from a file's head. The source must be opened again."""


class Spool(Scratch):
    """The blocks that have been fetched from the files of one source."""

    def __init__(self, *, remembers: bool = True) -> None:
        super().__init__()
        self.remembers = remembers
        """Whether what a pass finds is stored in the cache folder, and taken from there."""
        self.misjudged = False
        """Whether a head has misled, so that files must be checked in full when they are opened."""
        self.unchecked: list[Any] = []
        """The `StreamedTable`s that have not been read to the end."""
        self.outdated = False
        """Whether the last pass found columns or notes that a table lacked when it was opened."""
        self.faulty = False
        """Whether a pass has met a row that can't be read."""
        self.named: dict[tuple[Any, str], Stamp | None] = {}
        """The files that cells name, by file system and path. A missing one has no stamp."""
        self._files: dict[tuple[Any, str], SpooledFile] = {}
        self._attempts = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ()

    def file(self, filesystem: Any, path: str, name: str, stamp: Stamp) -> SpooledFile:
        if (filesystem, path) not in self._files:
            self._files[filesystem, path] = SpooledFile(filesystem, path, name, stamp)
        return self._files[filesystem, path]

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        before, self.keeping = self.keeping, False
        try:
            yield
        finally:
            self.keeping = before

    def start_again(self) -> None:
        """Forget the tables, which are about to be opened again. Heads get only a second chance."""
        self._attempts += self.outdated
        self.misjudged |= self._attempts > 1
        self.unchecked, self.outdated, self.faulty = [], False, False

    def release(self) -> None:
        """Free the disk. A later pass fetches the blocks again, and notices if they differ."""
        super().release()
        for file in self._files.values():
            file.forget_places()
