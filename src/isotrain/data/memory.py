"""Keep what reading found out in the cache folder, for later runs of the same code."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from isotrain.system.scratch import cache_root

_CHECKSUM_BYTES = 32


def remember(key: object, content: bytes) -> None:
    """`key` is made of JSON values. Only its hash is stored."""
    path = path_of(key)
    with suppress(OSError):  # A later run then reads the data again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as aside:
            written = Path(aside, path.name)
            written.touch(0o600)
            written.write_bytes(_checksum(path, content) + content)
            written.replace(path)


def recall(key: object) -> bytes | None:
    """Return None if nothing is stored, if it is damaged, or if another user could have written it.

    The last matters in a shared cache folder, because callers unpickle the content.
    """
    path = path_of(key)
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            return checked(path, file.read())
    return None


def checked(path: Path, stored: bytes) -> bytes | None:
    """The content of a file that `remember` wrote, or None if it is anything else."""
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def path_of(key: object) -> Path:
    text = json.dumps([_code(), os.getuid(), key], sort_keys=True)
    return cache_root() / "readings" / hashlib.sha256(text.encode()).hexdigest()[:32]


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


@cache
def _code() -> str:
    """A hash of isotrain's source, so that no one has to remember to raise a version."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
