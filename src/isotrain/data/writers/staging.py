"""Making a file appear whole or not at all."""

import errno
import os
import posixpath
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from isotrain.errors import InputError, RunError


def check_writable(destination: str) -> None:
    """Try the place, and leave nothing behind."""
    try:
        if (local := _local_path(destination)) is None:
            filesystem, path = _remote(destination)
            is_folder, special = filesystem.isdir(path), False
            filesystem.pipe_file(probe := _aside(path), b"")
            filesystem.rm_file(probe)
        else:
            is_folder, special = local.is_dir(), local.exists() and not local.is_file()
            if local.is_file() and not os.access(local, os.W_OK):
                raise PermissionError("the file is read-only")
            with tempfile.TemporaryFile(dir=next(p for p in local.parents if p.exists())):
                pass
    except Exception as error:  # Each store's client has errors of its own, for credentials too.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Can't write to {destination}: {cause}. Choose another place.") from None
    if is_folder or special or destination.endswith("/"):
        raise InputError(
            f"{destination} is a folder or a device. Name a file, such as predictions.csv."
        )


@contextmanager
def staged(destination: str) -> Iterator[IO[bytes]]:
    """A stream whose content replaces `destination` if the block ends without an error."""
    try:
        with _staged(destination) as stream:
            yield stream
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"Can't finish {destination}: {error.strerror}. Make room, and run the command again."
        ) from error


@contextmanager
def _staged(destination: str) -> Iterator[IO[bytes]]:
    if (local := _local_path(destination)) is None:
        filesystem, path = _remote(destination)
        with tempfile.TemporaryDirectory() as folder:
            with (copy := Path(folder, "output")).open("wb") as stream:
                yield stream
            try:
                filesystem.put_file(str(copy), aside := _aside(path))
                filesystem.mv(aside, path)
            except Exception as error:
                raise RunError(f"Can't write to {destination}: {error}") from error
        return
    local.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(_aside(local.as_posix()))
    try:
        with partial.open("xb") as stream:
            if local.exists():
                shutil.copymode(local, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(local)
    finally:
        partial.unlink(missing_ok=True)


def _aside(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name[:50]}.{secrets.token_hex(4)}.partial")


def _local_path(destination: str) -> Path | None:
    destination = destination.removeprefix("file://")
    return None if "://" in destination else Path(destination).expanduser().resolve()


def _remote(destination: str) -> tuple[Any, str]:
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(destination)
    return filesystem, path
