"""Turn any library's failed read or write into an error that names the path and the reason."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isotrain.errors import IsotrainError, RunError


@contextmanager
def reading(target: object) -> Iterator[None]:
    """Raise FileNotFoundError only for a missing file, and RunError for any other failure.

    Callers delete or rewrite a file that is missing, so a network error must never look like one.
    """
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileNotFoundError(errno.ENOENT, "No such file", str(target)) from error
    except Exception as error:  # Each object store's client has its own exception classes.
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise RunError(
            f"Can't read {target}: {reason}. Check the path and your access, then try again."
        ) from error


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Re-raise any failure to write `target` as a RunError."""
    try:
        yield
    except IsotrainError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        raise RunError(f"Can't write {target}: {reason}.") from error


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk so that they survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems can't sync a folder.
            raise
    finally:
        os.close(descriptor)
