"""Tell whether a file has changed without reading it."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fsspec.implementations.local import LocalFileSystem

_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "sha")
"""The names under which S3 and HTTP, Azure, GCS, the hub and GitHub give a content's version."""
_FINE_TICK, _COARSE_TICK = 0.02, 2.0
"""Two writes within this many seconds may get the same time, with and without fractions in it."""


@dataclass(frozen=True)
class Stamp:
    size: int | None
    version: str | None
    """It differs after any write. None if the storage gives no such value."""
    modified: str | None = None
    """A weaker sign of a write, which a new owner or a new link leaves as it is."""


def stamp_of(filesystem: Any, path: str, listed: Mapping[str, Any] | None = None) -> Stamp:
    """`listed` is the file's entry in a listing, which saves a request. Raises as `info` does."""
    if isinstance(filesystem, LocalFileSystem):
        status = os.stat(path)  # noqa: PTH116  # A folder may have a million files.
        return _on_disk(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    if listed is None or listed.get("size") is None or listed.get("islink"):
        filesystem.invalidate_cache(path)
        listed = filesystem.info(path)
    size = listed.get("size")
    version = next((str(listed[name]) for name in _VERSION_FIELDS if listed.get(name)), None)
    if version and not version.startswith("W/"):  # A weak ETag allows the bytes to differ.
        return Stamp(size, version, version)
    if listed.keys() >= {"ino", "mtime", "created"}:  # A wrapper around the local file system.
        mtime, ctime = (round(listed[name] * 1e9) for name in ("mtime", "created"))
        if not hasattr(os.stat_result, "st_birthtime"):  # Or "created" would be the birth time.
            return _on_disk(size, listed["ino"], mtime, ctime)
    return Stamp(size, None)


def stamp_if_there(
    filesystem: Any, path: str, listed: Mapping[str, Any] | None = None
) -> Stamp | None:
    """None for a missing file. One that can't be looked up has a stamp without a version."""
    try:
        return stamp_of(filesystem, path, listed)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception:  # Each object store's client has its own exception classes.
        return Stamp(None, None)


def _on_disk(size: int | None, inode: int, mtime_ns: int, ctime_ns: int) -> Stamp:
    """Copying tools restore a file's modification time, but none can restore its change time."""
    tick = _FINE_TICK if ctime_ns % 10**9 else _COARSE_TICK
    wait = tick - (time.time_ns() - ctime_ns) / 1e9
    if wait > 2 * tick or not ctime_ns:  # The storage's clock is ahead, or it keeps no times.
        return Stamp(size, None, str(mtime_ns))
    if wait > 0:
        time.sleep(wait)  # What is read afterwards can't be overwritten under the same time.
    return Stamp(size, f"{inode} {mtime_ns} {ctime_ns}", str(mtime_ns))
