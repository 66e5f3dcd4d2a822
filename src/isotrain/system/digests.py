"""The SHA-256 of files. A large one is read once on each host, until it changes."""

import hashlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from isotrain.system import progress
from isotrain.system.files import writing
from isotrain.system.scratch import cache_root

_CHUNK_BYTES = 256 * 2**10
_LARGE_BYTES = 16 * 2**20
_FILES_AT_ONCE = 8
# A file system may give two writes the same time if they are this close.
_SETTLED_SECONDS = 2


def digests(files: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(_digest, files))


def _digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < _LARGE_BYTES or time.time() - status.st_ctime < _SETTLED_SECONDS:
        return _read(path)
    # Copying tools restore a file's modification time, but none can restore its change time.
    state = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    note = cache_root() / "digests" / hashlib.sha256(repr(state).encode()).hexdigest()[:32]
    lock = FileLock(note.with_suffix(".lock"))
    with writing(note):
        note.parent.mkdir(parents=True, exist_ok=True)
        held = lock.acquire()
    with held:
        if not (note.is_file() and len(digest := note.read_text()) == 64):
            digest = _read(path)
            with writing(note):
                note.write_text(digest)
    return digest


def _read(path: Path) -> str:
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum.update(chunk)
            progress.advance()
    return checksum.hexdigest()
