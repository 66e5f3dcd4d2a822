"""Write a file under a temporary name and then rename it, so that it is never seen incomplete."""

import errno
import os
import posixpath
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from isotrain.data.storage import kind_of
from isotrain.errors import InputError, RunError


def check_writable(destination: str) -> None:
    """Check that `destination` can be written, using a temporary file that is then removed."""
    try:
        if (local := _local_path(destination)) is None:
            filesystem, path = url_to_fs(destination)
            kind = kind_of(filesystem, path)
            filesystem.pipe_file(probe := _aside(path), b"")
            filesystem.rm_file(probe)
        else:
            kind = kind_of(LocalFileSystem(), str(local))
            if kind == "file" and not os.access(local, os.W_OK):
                raise PermissionError("the file is read-only")
            with tempfile.TemporaryFile(dir=next(p for p in local.parents if p.exists())):
                pass
    except Exception as error:  # Each object store's client has its own exception classes.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Can't write to {destination}: {cause}. Choose another path.") from None
    if kind not in ("file", None) or destination.endswith("/"):
        raise InputError(
            f"{destination} is a folder or a device. Name a file, such as predictions.csv."
        )


@contextmanager
def staged(destination: str) -> Iterator[IO[bytes]]:
    """Yield a stream whose content replaces `destination` if the `with` block succeeds."""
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
        filesystem, path = url_to_fs(destination)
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
