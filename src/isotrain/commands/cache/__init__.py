"""`isotrain cache`: list what the cache folder holds, and delete what no process uses."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from isotrain.commands.cache.kinds import KINDS, Kind
from isotrain.credentials import redact
from isotrain.errors import InputError
from isotrain.system.leases import LEASES, lease_file, locked
from isotrain.system.scratch import cache_root

State = Literal["in use", "unused", "kept", "freed"]


@dataclass(frozen=True)
class Entry:
    kind: Kind
    path: Path
    subject: str
    size: int
    used_at: float
    state: State
    problem: str = ""
    """Why it could not be deleted."""


def survey(*, prune: bool) -> list[Entry]:
    """Anything that is not recognised is neither listed nor touched, and no link is followed."""
    root = cache_root()
    if root.exists() and not (root.is_dir() and os.access(root, os.R_OK | os.X_OK)):
        raise InputError(f"{root} is not a folder that you may read. Check ISOTRAIN_CACHE.")
    found = [_visit(kind, path, prune) for kind in KINDS for path in _paths(root, kind)]
    if prune:
        _remove_spare_locks(root)
    return [entry for entry in found if entry is not None]


def linked_folders() -> list[Path]:
    folders = sorted({cache_root() / kind.folder for kind in KINDS})
    return [folder for folder in folders if folder.is_symlink()]


def _names(folder: Path) -> list[str]:
    with suppress(OSError):
        return [] if folder.is_symlink() else sorted(each.name for each in folder.iterdir())
    return []


def _paths(root: Path, kind: Kind) -> Iterator[Path]:
    for name in _names(root / kind.folder):
        if re.fullmatch(kind.pattern, name):
            yield root / kind.folder / name


def _visit(kind: Kind, path: Path, prune: bool) -> Entry | None:
    try:
        if path.is_symlink() or not (path.is_dir() or path.is_file()) or not kind.is_ours(path):
            return None
        if not kind.parts(path):
            return None
        entry = _measured(kind, path)
    except OSError:
        return None  # It has just gone, or it is not of the expected type.
    with ExitStack() as locks:
        try:
            _lock_out(kind, path, locks, create=prune and not kind.kept)
            if kind.is_busy(path):
                return replace(entry, state="in use")
            if prune and not kind.kept:
                entry = _measured(kind, path)  # Its writer may have finished meanwhile.
                _delete(kind, path)
                return replace(entry, state="freed")
        except BlockingIOError:
            return replace(entry, state="in use")
        except FileNotFoundError:
            return None
        except OSError as error:
            return replace(entry, problem=error.strerror or str(error))
    return entry


def _measured(kind: Kind, path: Path) -> Entry:
    statuses = [status for part in kind.parts(path) for status in _statuses(part)]
    times, subject = [status.st_mtime for status in statuses], kind.describe(path) or kind.subject
    with suppress(OSError):
        if not (lease := lease_file(path)).is_symlink():
            times.append(lease.stat().st_mtime)
            if named := lease.read_text("utf-8", "replace"):
                subject = f"{subject}: {named}"
    size, used_at = sum(each.st_size for each in statuses), max(times or [path.stat().st_mtime])
    return Entry(kind, path, redact(subject), size, used_at, "kept" if kind.kept else "unused")


def _statuses(path: Path) -> Iterator[os.stat_result]:
    """Those of the files in a folder, or that of a file or a link."""
    is_folder = path.is_dir() and not path.is_symlink()
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in inside if is_folder else [path]:
        with suppress(FileNotFoundError):
            yield file.lstat()


def _lock_out(kind: Kind, path: Path, locks: ExitStack, *, create: bool) -> None:
    """Raise BlockingIOError if the entry is in use. Whoever comes now waits for `locks`."""
    lease = lease_file(path)
    try:
        if create:
            lease.parent.mkdir(exist_ok=True)
        _hold(lease, locks, os.O_CREAT if create else 0)
    except OSError as error:
        # A lease that is missing is not held, and a full disk must not prevent freeing it.
        if error.errno not in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
            raise
    if lock := kind.lock(path):
        with suppress(FileNotFoundError):
            _hold(lock, locks)


def _hold(lock: Path, locks: ExitStack, flags: int = 0) -> None:
    locks.callback(os.close, locked(lock, os.O_RDWR | flags, fcntl.LOCK_EX | fcntl.LOCK_NB))


def _delete(kind: Kind, path: Path) -> None:
    for part in kind.parts(path):
        if part.is_dir() and not part.is_symlink():
            _remove_folder(part, last=kind.lock(path))
        else:
            part.unlink(missing_ok=True)


def _remove_folder(folder: Path, last: Path | None) -> None:
    """The lock goes last, so that what an interrupted prune leaves is still recognised."""
    for each in sorted(folder.iterdir(), key=lambda each: each == last):
        if each.is_dir() and not each.is_symlink():
            shutil.rmtree(each)
        else:
            each.unlink()
    with suppress(OSError):  # NFS keeps a stand-in for the lock until it is closed.
        folder.rmdir()


def _remove_spare_locks(root: Path) -> None:
    """Remove the leases and locks of entries that are gone, unless one is about to be written."""
    for kind in KINDS:
        names = {name.removesuffix(".lock") for name in _names(root / kind.folder)}
        leased = (name.partition(".") for name in _names(root / LEASES))
        names |= {name for folder, _, name in leased if folder == kind.folder}
        for path in (root / kind.folder / name for name in names):
            if not re.fullmatch(kind.pattern, path.name) or os.path.lexists(path):
                continue
            beside = path.with_suffix(".lock")
            for lock in [lease_file(path), *([beside] if kind.lock(path) == beside else [])]:
                with suppress(OSError), ExitStack() as locks:
                    _hold(lock, locks)
                    is_ours = lock != beside or not lock.stat().st_size
                    if is_ours and not os.path.lexists(path) and not lock.parent.is_symlink():
                        lock.unlink()
