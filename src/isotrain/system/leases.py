"""Mark entries of the cache as in use, so that `isotrain cache --prune` leaves them alone.

A lease is a shared lock on a file in `leases`, which the system releases however a process ends.
The file's time says when the entry was last used, and its text what the entry is of.
"""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from isotrain.credentials import redact
from isotrain.system.scratch import cache_root

LEASES = "leases"
_extensions: list[dict[Path, int | None]] = []
_until_exit: dict[Path, "Lease"] = {}


def lease_file(entry: Path) -> Path:
    """An entry is a file or a folder two levels below the cache folder, such as tokens/KEY."""
    return entry.parent.parent / LEASES / f"{entry.parent.name}.{entry.name}"


class Lease:
    """Take it before looking at `entry`. It ends with its block, or when it is collected."""

    def __init__(self, entry: Path, subject: str = "") -> None:
        self.release = weakref.finalize(self, _close, _share(entry, subject))
        for extended in _extensions:
            if entry not in extended:
                extended[entry] = _share(entry, "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lease_until_exit(entry: Path, subject: str = "") -> None:
    """For a worker's process, which ends with its job."""
    _until_exit[entry] = Lease(entry, subject)


@contextmanager
def leases_extended() -> Iterator[None]:
    """Whatever this process leases during the block stays in use until the block ends."""
    extended: dict[Path, int | None] = {}
    _extensions.append(extended)
    try:
        yield
    finally:
        _extensions[:] = [other for other in _extensions if other is not extended]
        for descriptor in extended.values():
            _close(descriptor)


def locked(path: Path, flags: int, operation: int) -> int:
    """Open and lock `path`. Pruning deletes a lock while it holds it, which takes another try."""
    while True:
        descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, operation)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.lstat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _share(entry: Path, subject: str) -> int | None:
    if entry.parent.parent != cache_root():
        return None
    path, descriptor = lease_file(entry), None
    # A full disk is reported by whatever writes the entry. Without locks, nothing is pruned.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = locked(path, os.O_RDONLY | os.O_CREAT, fcntl.LOCK_SH)
        path.touch()
        if subject:
            path.write_text(redact(subject), "utf-8", "replace")
    return descriptor


def _close(descriptor: int | None) -> None:
    if descriptor is not None:
        with suppress(OSError):
            os.utime(descriptor)
        os.close(descriptor)
