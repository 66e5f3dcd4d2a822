"""Keep cached files open while workers may need them, so that deleting a cache loses nothing."""

import os
import shutil
import uuid
from pathlib import Path
from typing import IO

from isotrain.system.files import writing
from isotrain.system.scratch import cache_root


class HeldFiles:
    """An open file outlives its name, so a deleted one can be written again, byte for byte."""

    def __init__(self) -> None:
        self._files: dict[Path, IO[bytes]] = {}

    def hold(self, folder: Path) -> None:
        """Hold the files of a cached folder. A user's own folder is never written to."""
        from huggingface_hub import constants

        caches = (cache_root(), Path(constants.HF_HUB_CACHE).expanduser())
        if any(folder.resolve().is_relative_to(cache.resolve()) for cache in caches):
            for path in folder.glob("*"):
                if path.is_file() and path not in self._files:
                    self._files[path] = path.open("rb")

    def restore(self) -> None:
        """Write back each file that is gone."""
        for path, file in self._files.items():
            if not path.exists():
                with writing(path):
                    _write_back(file, path)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def _write_back(file: IO[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, before = path.with_name(f".{uuid.uuid4().hex}"), os.fstat(file.fileno())
    try:
        file.seek(0)
        with partial.open("wb") as copy:
            shutil.copyfileobj(file, copy)
        # Ray's nodes recognise their copies by the time.
        os.utime(partial, ns=(before.st_atime_ns, before.st_mtime_ns))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
