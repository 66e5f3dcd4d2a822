"""A folder on a local disk or at any fsspec URL, with atomic writes."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from isotrain.errors import InputError
from isotrain.system.files import reading, sync, writing

PARTIAL = ".partial-"
"""The prefix of any file or folder that is still being written."""
_READ_BYTES = 4 << 20


@dataclass(frozen=True)
class Folder:
    """Holds only a URL, so it can be sent to workers, which connect with their own credentials."""

    url: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        location = os.fspath(location).removeprefix("file://")
        if "://" not in location:
            return cls(str(Path(location).expanduser().resolve()))
        folder = cls(location.rstrip("/"))
        try:
            folder.connect()
        except (ImportError, ValueError) as error:
            hint = ' Run: pip install ".[s3]"' if location.startswith("s3") else ""
            raise InputError(f"Can't open {location}: {error}.{hint}") from None
        return folder

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        return Folder(self.url.rpartition("/")[0])

    @property
    def local_path(self) -> Path | None:
        return None if "://" in self.url else Path(self.url or "/")

    def connect(self, name: str = "") -> tuple[Any, str]:
        """The file system, and the path of `name` in it."""
        url = (self / name).url if name else self.url
        if self.local_path is not None:
            return LocalFileSystem(), url or "/"
        # Other processes write here too, so a cached listing would be out of date.
        filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        return filesystem, path

    def names(self) -> list[str]:
        """The names directly inside this folder, or none if it doesn't exist."""
        filesystem, path = self.connect()
        try:
            with reading(self):
                entries = [entry.rstrip("/") for entry in filesystem.ls(path, detail=False)]
        except FileNotFoundError:
            return []
        return sorted(entry.rpartition("/")[2] for entry in entries if entry != path)

    def has(self, name: str) -> bool:
        """Whether there is a file called `name`. Raises RunError if the storage can't say."""
        try:
            # fsspec's isfile would return False after any error, even a temporary one.
            return bool(self._info(name)["type"] == "file")
        except FileNotFoundError:
            return False

    def size(self, name: str) -> int:
        return int(self._info(name)["size"])

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        filesystem, path = self.connect(name)
        with reading(self / name):
            content: bytes = filesystem.cat_file(path, start=start, end=stop)
        return content

    def sha256(self, name: str) -> str:
        checksum, size = hashlib.sha256(), self.size(name)
        for start in range(0, size, _READ_BYTES):
            checksum.update(self.read(name, start, min(start + _READ_BYTES, size)))
        return checksum.hexdigest()

    def write(self, name: str, content: bytes | memoryview) -> None:
        with writing(self / name):
            if self.local_path is None:
                # An object store shows an object only once all of it is there.
                filesystem, path = self.connect(name)
                _make_parent(filesystem, path)
                filesystem.pipe_file(path, bytes(content))
                return
            self.local_path.mkdir(parents=True, exist_ok=True)
            partial = self.local_path / f"{PARTIAL}{uuid.uuid4().hex}"
            try:
                partial.write_bytes(content)
                sync(partial)
                partial.replace(self.local_path / name)
            finally:
                partial.unlink(missing_ok=True)
            sync(self.local_path)

    def write_json(self, name: str, value: object) -> None:
        self.write(name, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())

    def remove(self, name: str) -> None:
        """Remove a file or a whole folder, if it is there."""
        with writing(self / name), suppress(FileNotFoundError):
            if self.local_path is None:
                filesystem, path = self.connect(name)
                filesystem.rm(path, recursive=True)
            elif (target := self.local_path / name).is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            else:
                target.unlink()

    def upload(self, source: Path, last: str | None = None) -> None:
        """Copy the files in `source` here, ending with the one called `last`."""
        for file in sorted(source.iterdir(), key=lambda file: file.name == last):
            if file.is_dir():
                (self / file.name).upload(file)
                continue
            filesystem, path = self.connect(file.name)
            with writing(self / file.name):
                _make_parent(filesystem, path)
                filesystem.put_file(str(file), path)

    def download(self, destination: Path, wanted: Callable[[str], bool] | None = None) -> Path:
        """Copy the files directly inside this folder, or those whose names are `wanted`."""
        destination.mkdir(parents=True, exist_ok=True)
        for name in filter(self.has, filter(wanted, self.names())):
            filesystem, path = self.connect(name)
            with reading(self / name):
                filesystem.get_file(path, str(destination / name))
        return destination

    def _info(self, name: str) -> Any:
        filesystem, path = self.connect(name)
        with reading(self / name):
            return filesystem.info(path)


def _make_parent(filesystem: Any, path: str) -> None:
    # Skip object stores, whose paths start with a bucket. They have no folders, and makedirs would
    # create the bucket even if its name was misspelt.
    if path.startswith("/"):
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
