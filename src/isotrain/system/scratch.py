"""The cache folder, and short-lived folders in it: a temp disk is often too small for a model."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from isotrain.system.files import writing

IN_USE = ".in-use"


def cache_root() -> Path:
    """`$ISOTRAIN_CACHE`, or `isotrain` in the user's cache folder."""
    if chosen := os.environ.get("ISOTRAIN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isotrain"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    root = cache_root() / "scratch"
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(root)
        folder = Path(tempfile.mkdtemp(dir=root))
    try:
        with filelock.FileLock(folder / IN_USE):
            (folder / "files").mkdir()
            yield folder / "files"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(root: Path) -> None:
    """Remove the folders that killed processes left behind. Nobody holds their locks."""
    for folder in root.iterdir():
        with suppress(OSError):
            # A folder without a lock was deleted while in use, and its owner has restored it.
            if (folder / IN_USE).exists() and time.time() - folder.stat().st_mtime > 60:
                with filelock.FileLock(folder / IN_USE, timeout=0):
                    shutil.rmtree(folder)
