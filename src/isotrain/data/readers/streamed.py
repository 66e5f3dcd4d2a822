"""Open a large file by its head, and check the rest of it in the pass that uses its rows."""

import hashlib
import json
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from filelock import FileLock

from isotrain.config.reading import Reading
from isotrain.credentials import public
from isotrain.data import memory
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.spool import MisjudgedError, Spool
from isotrain.errors import InputError

LARGE_BYTES = 1 << 20
"""A smaller file is checked in full when it is opened."""
_HEAD_ROWS = 100
_HEAD_BYTES = 1 << 16


@dataclass
class Findings:
    rows: int = 0
    keys: Counter[str] = field(default_factory=Counter)
    """In how many rows each key appears, for a format whose rows name their own columns."""


class _Remembered(NamedTuple):
    version: str | None
    digest: str
    findings: Findings | None
    """None if the head is misleading."""


class StreamedTable(FileTable):
    """If its file allows one pass, the columns and notes are those of its head until that ends."""

    has_head = True
    """False if the format declares its columns, so that no row can disprove them."""

    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        self.checked = False
        self.key: list[object] = []
        """Names what is remembered of this content, wherever the file is."""
        self._spool: Spool | None = None
        if file.spool and file.one_pass and (file.stamp.size or 0) > LARGE_BYTES:
            head = hashlib.sha256(file.head(_HEAD_BYTES)).hexdigest()
            kind = [type(self).__name__, reading.encoding, reading.text_unit]
            self.key, self._spool = [*kind, file.stamp.size, head], file.spool
            if (known := self._remembered()) and known.findings is None:
                self._spool = None

    def read(self, findings: Findings | None) -> Generator[Any, None, None]:
        """Yield the rows. With `findings`, also check them and count their keys."""
        yield from ()

    def adopt(self, findings: Findings) -> None:
        """Set the columns, the notes and the number of rows."""

    @property
    def trusts_head(self) -> bool:
        return self._spool is not None

    def misjudge(self) -> MisjudgedError:
        """Return the error to raise when the rows that were yielded so far may be wrong."""
        assert self._spool is not None
        self._spool.misjudged = True
        self._remember(None)
        return MisjudgedError(self.name)

    def begin(self) -> None:
        """A subclass calls this once it can `read`."""
        if self._spool is not None and self.recall():
            return
        if self._spool is not None:
            head = Findings()
            with closing(self.read(head)) as rows:
                head.rows = sum(1 for _ in islice(rows, _HEAD_ROWS))
            self.adopt(head)
            if not self.has_head or (head.rows == _HEAD_ROWS and self.columns):
                self._spool.unchecked.append(self)
                return
        self.check()

    def rows(self) -> Iterator[Any]:
        if self.checked:
            yield from self.read(None)
            return
        findings = Findings()
        try:
            for row in self.read(findings):
                findings.rows += 1
                yield row
        except InputError:
            if self._spool is not None:
                self._spool.faulty = True
            raise
        self._remember(findings)
        self._settle(findings)

    def check(self) -> None:
        if not self.checked:
            deque(self.rows(), maxlen=0)

    def recall(self) -> bool:
        """Take an earlier pass's findings. A file that may be a copy is hashed to make sure."""
        if not (known := self._remembered()) or known.findings is None:
            return False
        if known.version is None or known.version != self._version():
            if self.content_hash != known.digest:
                return False
            self._remember(known.findings)
        self.content_hash = known.digest
        self._settle(known.findings)
        return True

    def fingerprint(self) -> str:
        self.check()
        return super().fingerprint()

    def _settle(self, findings: Findings) -> None:
        spool, before = self._spool, (self.columns, self.notes)
        self.adopt(findings)
        self.checked = True
        if spool is None or self not in spool.unchecked:
            return
        spool.unchecked.remove(self)
        if (self.columns, self.notes) != before:
            spool.outdated = True
            if spool.keeping:  # The task is still being chosen, from the columns of the head.
                spool.misjudged = True
                raise MisjudgedError(self.name)

    def _version(self) -> str | None:
        """Two files may have the same ETag, so a version counts only at its own path."""
        version = self.file.stamp.version
        return (
            version
            and hashlib.sha256(ascii([public(self.file.path), version]).encode()).hexdigest()
        )

    def _remembered(self) -> _Remembered | None:
        stored = self._spool and self._spool.remembers and memory.recall(self.key)
        if not stored:
            return None
        version, digest, found = json.loads(stored)
        return _Remembered(version, digest, found and Findings(found[0], Counter(found[1])))

    def _remember(self, findings: Findings | None) -> None:
        if self._spool is not None and self._spool.remembers:
            found = findings and [findings.rows, findings.keys]
            known = [self._version(), self.content_hash if findings else "", found]
            memory.remember(self.key, json.dumps(known).encode())


@contextmanager
def sole_reader(spool: Spool) -> Iterator[None]:
    """Wait for another process that is reading the unchecked files, and take what it found.

    Under torchrun, each process of a host gets here at the same time.
    """
    with ExitStack() as held:
        if spool.unchecked:
            lock = memory.path_of([table.key for table in spool.unchecked]).with_suffix(".lock")
            with suppress(OSError):  # Writing the tokens reports a cache folder that is unusable.
                lock.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(lock))
            with spool.last_pass():
                for table in [*spool.unchecked]:
                    table.recall()
        yield
