"""A folder on a local disk or at any fsspec URL, with atomic writes and retries."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from isotrain.credentials import public, remember
from isotrain.errors import InputError, RunError
from isotrain.runs import s3
from isotrain.runs.retrying import retried, server_answer
from isotrain.system import progress
from isotrain.system.files import reading, sync, writing

Result = TypeVar("Result")
Pieces = Callable[[], Iterable[bytes | memoryview]]
"""Gives a file's content from its start. A write that is retried calls it again."""

MODULE_FOLDER = re.compile(r"\d+_[A-Z][A-Za-z]+")
"""The only folders that are part of a model, such as sentence-transformers' 1_Pooling."""
PARTIAL = ".partial-"
"""The prefix of any file or folder that is still being written."""
READ_BYTES = 8 << 20
READS_AT_ONCE = 8
_SYNC_BYTES = 256 << 20


@dataclass(frozen=True)
class Folder:
    """Holds only a URL, so it can be sent to workers, which connect with their own credentials."""

    url: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        location = os.fspath(location).removeprefix("file://")
        if "://" not in location:
            return cls(str(Path(location).expanduser().resolve()))
        remember(location)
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
        return public(self.url)

    def __repr__(self) -> str:
        return f"Folder({str(self)!r})"

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        return Folder(self.url.rpartition("/")[0])

    @property
    def local_path(self) -> Path | None:
        return None if "://" in self.url else Path(self.url or "/")

    @property
    def is_on_s3(self) -> bool:
        return self.url.partition("://")[0] in s3.PROTOCOLS

    def connect(self, name: str = "") -> tuple[Any, str]:
        """The file system, and the path of `name` in it."""
        url = (self / name).url if name else self.url
        if self.local_path is not None:
            return LocalFileSystem(), url or "/"
        if self.is_on_s3:
            return s3.connect(url)
        # Other processes write here too, so a cached listing would be out of date.
        filesystem, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        return filesystem, path

    def names(self) -> list[str]:
        """The names directly inside this folder, or none if it doesn't exist."""

        def list_names(filesystem: Any, path: str) -> list[str]:
            entries = (entry.rstrip("/") for entry in filesystem.ls(path, detail=False))
            return sorted(entry.rpartition("/")[2] for entry in entries if entry != path)

        try:
            return self._ask("", list_names)
        except FileNotFoundError:
            return []

    def has(self, name: str) -> bool:
        """Whether there is a file called `name`. Raises RunError if the storage can't say."""
        try:
            # fsspec's isfile would return False after any error, even a temporary one.
            return bool(self._info(name)["type"] == "file")
        except FileNotFoundError:
            return False

    def size(self, name: str) -> int:
        return int(self._info(name)["size"])

    def etag(self, name: str) -> str | None:
        """What `replace_if` knows this version of a file by. Only S3 has one."""
        return str(self._info(name)["ETag"]) if self.is_on_s3 else None

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        content: bytes = self._ask(name, lambda fs, path: fs.cat_file(path, start=start, end=stop))
        progress.advance()
        return content

    def read_exactly(self, name: str, start: int, stop: int) -> bytes:
        """Read a range that is known to exist. A short answer is then the storage's fault."""

        def read(filesystem: Any, path: str) -> bytes:
            content: bytes = filesystem.cat_file(path, start=start, end=stop)
            if len(content) != stop - start:
                raise ConnectionError(f"got {len(content)} bytes and asked for {stop - start}")
            progress.advance()
            return content

        return self._ask(name, read)

    def pieces(self, name: str) -> Iterator[bytes]:
        """A file's content in order, with a few pieces fetched at a time."""
        size = self.size(name)
        starts = range(0, size, READ_BYTES)
        with ThreadPoolExecutor(READS_AT_ONCE) as threads:
            for first in range(0, len(starts), READS_AT_ONCE):
                yield from threads.map(
                    lambda start: self.read_exactly(name, start, min(start + READ_BYTES, size)),
                    starts[first : first + READS_AT_ONCE],
                )

    def sha256(self, name: str) -> str:
        checksum = hashlib.sha256()
        for piece in self.pieces(name):
            checksum.update(piece)
        return checksum.hexdigest()

    def write(self, name: str, content: bytes) -> None:
        self.write_pieces(name, len(content), lambda: [content])

    def write_pieces(self, name: str, size: int, pieces: Pieces) -> None:
        """Write a file of about `size` bytes without holding it. A failure leaves none of it."""

        def counted() -> Iterator[bytes | memoryview]:
            for piece in pieces():
                yield piece
                progress.advance()

        def write(filesystem: Any, path: str) -> None:
            if self.local_path is not None:
                _write_to_disk(Path(path), counted())
            elif self.is_on_s3:
                s3.upload(filesystem, path, size, counted())
            else:
                _write_to_store(filesystem, path, size, counted())

        self._change(name, write)

    def replace_if(self, name: str, content: bytes | None, etag: str | None) -> None:
        """Write a file, or remove it if `content` is None. Read it back to learn the outcome.

        On S3 nothing happens if the file has changed since it had `etag`, or, if that is None,
        since it was missing. Other stores can't check that.
        """
        if self.is_on_s3:
            self._change(name, partial(s3.replace_if, content=content, etag=etag))
        elif content is None:
            self.remove(name)
        else:
            self.write(name, content)

    def write_json(self, name: str, value: object) -> None:
        self.write(name, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())

    def remove(self, name: str) -> None:
        """Remove a file or a whole folder, if it is there."""

        def remove(filesystem: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                if self.local_path is None:
                    filesystem.rm(path, recursive=True)
                elif (target := self.local_path / name).is_dir() and not target.is_symlink():
                    shutil.rmtree(target)
                else:
                    target.unlink()

        self._change(name, remove)
        progress.advance()

    def abort_uploads(self) -> None:
        """Free what killed writers left on S3, if these credentials may. Nobody may be writing."""
        if self.is_on_s3:
            with suppress(RunError):
                self._change("", s3.abort_uploads)

    def upload(self, source: Path, last: str | None = None) -> None:
        """Copy the files in `source` here, ending with the one called `last`."""
        for file in sorted(source.iterdir(), key=lambda file: file.name == last):
            if file.is_dir():
                (self / file.name).upload(file)
            else:
                Folder(str(source))._copy(file.name, self)

    def download(self, destination: Path, wanted: Callable[[str], bool] | None = None) -> Path:
        """Copy this folder's files, or those whose names are `wanted`, and its `MODULE_FOLDER`s."""
        with writing(destination):
            destination.mkdir(parents=True, exist_ok=True)
        for name in self.names():
            if MODULE_FOLDER.fullmatch(name) and not self.has(name):
                (self / name).download(destination / name, wanted)
            elif (wanted is None or wanted(name)) and self.has(name):
                self._copy(name, Folder(str(destination)))
        return destination

    def _copy(self, name: str, destination: "Folder") -> None:
        destination.write_pieces(name, self.size(name), partial(self.pieces, name))

    def _info(self, name: str) -> Any:
        return self._ask(name, lambda filesystem, path: filesystem.info(path))

    def _ask(self, name: str, question: Callable[[Any, str], Result]) -> Result:
        with reading(self / name if name else self):
            try:
                return retried(partial(question, *self.connect(name)))
            except FileNotFoundError as error:
                if server_answer(error)[1] == "NoSuchBucket":
                    raise OSError("its bucket doesn't exist") from error
                raise

    def _change(self, name: str, change: Callable[[Any, str], None]) -> None:
        with writing(self / name):
            retried(partial(change, *self.connect(name)))


def _write_to_disk(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staging, synced = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}"), 0
    try:
        with staging.open("wb") as file:
            for piece in pieces:
                file.write(piece)
                # One sync of many gigabytes at the end would look like a stall.
                if file.tell() - synced >= _SYNC_BYTES:
                    os.fsync(file.fileno())
                    synced = file.tell()
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)
    sync(path.parent)


def _write_to_store(
    filesystem: Any, path: str, size: int, pieces: Iterable[bytes | memoryview]
) -> None:
    # Skip object stores, whose paths start with a bucket. They have no folders, and makedirs would
    # create the bucket even if its name was misspelt.
    if path.startswith("/"):
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    if size <= READ_BYTES:  # One request, so that a reader never sees a part of it.
        filesystem.pipe_file(path, b"".join(pieces))
        return
    try:
        with filesystem.open(path, "wb") as file:
            for piece in pieces:
                file.write(piece)
    except BaseException:
        with suppress(Exception):  # Closing the file has stored what there was of it.
            filesystem.rm_file(path)
        raise
