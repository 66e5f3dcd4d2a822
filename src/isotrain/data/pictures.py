"""Find the image that a cell names or holds. `pixels.py` decodes it."""

import hashlib
import os
import posixpath
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import fsspec
from PIL import Image

from isotrain.credentials import public
from isotrain.data import pixels
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.formats import is_image_name
from isotrain.data.readers.image_files import ImagePath
from isotrain.data.stamps import stamp_if_there
from isotrain.data.values import excerpt, is_blank
from isotrain.errors import InputError

_MOST_FILE_BYTES = 2**30


@dataclass(frozen=True)
class Picture:
    """One row's image. A file is read only when it is decoded, or sent to another process."""

    digest: str
    """A hash of the content, which stands for the image in fingerprints and in finding copies."""
    content: DataFile | bytes | Image.Image | None = field(default=None, repr=False)
    problem: str | None = field(default=None, repr=False)
    """Why there is no content, in words that can follow "a row with"."""
    path: str | None = field(default=None, repr=False)
    """For messages, the file that the row names."""

    def decode(self, place: str, least_side: int | None = None) -> Image.Image:
        """Raises `pixels.UnusableImageError`. See `pixels.decode` for `least_side`."""
        if self.content is None:
            raise pixels.UnusableImageError(self.problem)
        if isinstance(self.content, Image.Image):
            return self.content
        return pixels.decode(self._read(), self.locate(place), least_side)

    def locate(self, place: str) -> str:
        return f"{place}: {self.path}" if self.path else place

    def _read(self) -> Any:
        if isinstance(self.content, DataFile):
            return b"".join(self.content.blocks())
        return self.content

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that gets it may be on a host that doesn't have the file.
        return Picture, (self.digest, self._read(), self.problem, self.path)


def looks_like_image(cell: object) -> bool:
    if isinstance(cell, dict):
        return bool(cell) and cell.keys() <= {"bytes", "path"}
    if isinstance(cell, str | os.PathLike):
        return is_image_name(os.fspath(cell).strip())
    return isinstance(cell, bytes | Image.Image)


class PictureFinder:
    """Turns cells into pictures. It remembers each file's hash, since a table is read often."""

    def __init__(self) -> None:
        self._files: dict[DataFile, Picture] = {}

    def find(self, cell: object, place: str, table_file: DataFile | None) -> Picture:
        """A path is relative to `table_file`'s folder, or without one to the working folder."""
        if isinstance(cell, dict) and looks_like_image(cell):  # How `datasets` stores an image.
            cell = cell.get("bytes") or cell.get("path")
        if is_blank(cell):
            return _without_content("no image")
        if isinstance(cell, ImagePath):
            return self._of_file(cell.file)
        if isinstance(cell, str | os.PathLike):
            file = _named_file(os.fspath(cell).strip(), place, table_file)
            _note_stamp(file)
            return replace(self._of_file(file), path=file.name)
        if isinstance(cell, bytes):
            return Picture(hashlib.sha256(cell).hexdigest(), cell)
        if isinstance(cell, Image.Image):
            return _of_object(cell, place)
        raise InputError(
            f"{place}: found {excerpt(cell)} where an image is needed. Give a file's path, its "
            "bytes or a PIL image, or name another column with --image-column."
        )

    def _of_file(self, file: DataFile) -> Picture:
        if file not in self._files:
            self._files[file] = _hashed(file)
        return self._files[file]


def _named_file(name: str, place: str, table_file: DataFile | None) -> DataFile:
    if "://" in name:
        raise InputError(
            f"{place}: the image is a URL, and isotrain doesn't download what a cell names. Save "
            "the images beside the data file, and give their paths from its folder."
        )
    if table_file is None:
        return DataFile(fsspec.filesystem("file"), Path(name).absolute().as_posix(), name)
    path, shown = (
        posixpath.join(posixpath.dirname(own), name) for own in (table_file.path, table_file.name)
    )
    return DataFile(table_file.filesystem, path, public(shown), spool=table_file.spool)


def _note_stamp(file: DataFile) -> None:
    """A table stays the same when one of its images changes, so a later run checks these too."""
    if file.spool is not None and (file.filesystem, file.path) not in file.spool.named:
        file.spool.named[file.filesystem, file.path] = stamp_if_there(file.filesystem, file.path)


def _hashed(file: DataFile) -> Picture:
    """Only a file that isn't there is passed over. Any other failure to read it may not last."""
    try:
        info = file.filesystem.info(file.path)
    except (FileNotFoundError, NotADirectoryError):
        info = None
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't read the image {excerpt(file.name)}: {getattr(error, 'strerror', error)}. "
            "Check the file, and --image-column."
        ) from None
    if info is None or info["type"] != "file":
        return _without_content("an image file that doesn't exist")
    digest, size = hashlib.sha256(), 0
    for block in file.blocks():
        digest.update(block)
        if (size := size + len(block)) > _MOST_FILE_BYTES:
            raise InputError(f"{file.name} has over 1 GiB. Shrink the image, or remove it.")
    return Picture(digest.hexdigest(), file)


def _of_object(image: Image.Image, place: str) -> Picture:
    try:
        plain = pixels.as_seen(image, place)
    except pixels.UnusableImageError as error:
        return _without_content(str(error))
    return Picture(hashlib.sha256(f"{plain.size}".encode() + plain.tobytes()).hexdigest(), plain)


def _without_content(problem: str) -> Picture:
    return Picture("", problem=problem)
