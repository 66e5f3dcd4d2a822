"""Fetch a file in blocks. Each is hashed as it arrives, and may be kept in a scratch file."""

import hashlib
import io
import os
import shutil
import tempfile
import weakref
from array import array
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from isotrain.data.stamps import Stamp, stamp_of
from isotrain.errors import InputError
from isotrain.system.scratch import cache_root

BLOCK = 1 << 18
_MOST_AHEAD = 32
"""The most blocks in one request. Requests start small, because most readers want only a head."""
_HASH = 16
_UNSEEN, _NOT_KEPT = -2, -1


class Scratch:
    """One file on the local disk, for the blocks of any number of files."""

    def __init__(self) -> None:
        self.keeping = True
        self._scratch: IO[bytes] | None = None
        self._end = 0

    def release(self) -> None:
        if self._scratch is not None:
            self._scratch.close()
        self._scratch, self._end, self.keeping = None, 0, False

    def keep(self, block: bytes) -> int:
        """Return the block's place in the scratch file, which takes at most half the free disk."""
        if not self.keeping:
            return _NOT_KEPT
        folder = cache_root() / "scratch"
        try:
            if self._scratch is None:
                folder.mkdir(parents=True, exist_ok=True)
                # It has no name, so not even a killed process leaves it behind.
                self._scratch = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._scratch.close)
            if shutil.disk_usage(folder).free < self._end + len(block):
                return _NOT_KEPT
            if os.pwrite(self._scratch.fileno(), block, self._end) < len(block):
                return _NOT_KEPT
        except OSError:
            return _NOT_KEPT
        self._end += len(block)
        return self._end - len(block)

    def kept(self, place: int, size: int) -> bytes:
        assert self._scratch is not None
        return os.pread(self._scratch.fileno(), size, place)


class SpooledFile:
    """The hash of each block of one file, and its place in the scratch file."""

    def __init__(self, filesystem: Any, path: str, name: str, stamp: Stamp) -> None:
        self.filesystem, self.path, self.name, self.stamp = filesystem, path, name, stamp
        self.places = array("q")
        self.length: int | None = None
        """It is known once the last block, which is short or empty, has been fetched."""
        self._hashes = bytearray()
        self._seen, self._changed = 0, False

    @property
    def is_stream(self) -> bool:
        """Many web servers can't send a part of a file, so it is fetched in one request."""
        return "http" in self.filesystem.protocol

    def open(self, scratch: Scratch) -> IO[bytes]:
        return io.BufferedReader(_Reader(self, scratch), 1 << 16)

    def forget_places(self) -> None:
        self.places = array("q", (min(place, _NOT_KEPT) for place in self.places))

    def place(self, index: int) -> int:
        return self.places[index] if index < len(self.places) else _UNSEEN

    def digest(self, scratch: Scratch) -> str:
        """A hash of the stored bytes. It fetches only the blocks that no pass has."""
        with _Reader(self, scratch) as reader:
            index = 0
            while not self._is_whole():
                if self.place(index) == _UNSEEN:
                    reader.fetch(index)
                index += 1
        return hashlib.sha256(self._hashes).hexdigest()

    def add(self, index: int, block: bytes, scratch: Scratch) -> None:
        found, at = (
            hashlib.sha256(block).digest()[:_HASH],
            slice(index * _HASH, (index + 1) * _HASH),
        )
        first = self.place(index) == _UNSEEN
        if first:
            missing = max(index + 1 - len(self.places), 0)
            self.places.extend([_UNSEEN] * missing)
            self._hashes += bytes(_HASH * missing)
            self._hashes[at], self._seen = found, self._seen + 1
        if len(block) < BLOCK:
            self.length = index * BLOCK + len(block)
        ends_early = self.length is not None and self.length // BLOCK + 1 != len(self.places)
        self._changed |= self._hashes[at] != found or ends_early
        self._changed = self._changed or (first and self._was_written_to())
        if self._changed:
            raise InputError(
                f"{self.name} changed while it was being read. Run again once it is complete."
            )
        if self.places[index] < 0:
            self.places[index] = scratch.keep(block)

    def _is_whole(self) -> bool:
        return self.length is not None and self._seen == len(self.places)

    def _was_written_to(self) -> bool:
        """Asked when the last of several blocks arrives, since they may be of two versions."""
        if self._seen == 1 or not self._is_whole() or self.is_stream:
            return False
        now = stamp_of(self.filesystem, self.path)
        return (now.size, now.modified) != (self.stamp.size, self.stamp.modified)


class _Reader(io.RawIOBase):
    """Takes kept blocks from the scratch file, and opens the source only for the others."""

    def __init__(self, file: SpooledFile, scratch: Scratch) -> None:
        self._file, self._scratch = file, scratch
        self._position = 0
        self._recent: dict[int, bytes] = {}
        self._opened = ExitStack()
        self._source: Any = None
        self._next, self._ahead = 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        file = self._file
        if whence == os.SEEK_END:
            if file.is_stream or file.stamp.size is None:
                file.digest(self._scratch)
            offset += (file.stamp.size or 0) if file.length is None else file.length
        elif whence == os.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise OSError("it is shorter than its format allows")
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        file, (index, start) = self._file, divmod(self._position, BLOCK)
        if file.place(index) < 0 and index not in self._recent and not self._is_past_end():
            self.fetch(index)
        if self._is_past_end():
            return 0
        size = min(len(buffer), BLOCK - start)
        if file.length is not None:
            size = min(size, file.length - self._position)
        if (place := file.place(index)) >= 0:
            buffer[:size] = self._scratch.kept(place + start, size)
        else:
            buffer[:size] = memoryview(self._recent[index])[start : start + size]
        self._position += size
        return size

    def close(self) -> None:
        self._opened.close()
        super().close()

    def fetch(self, index: int) -> None:
        try:
            self._fetch(index)
        except (InputError, OSError):
            raise
        except Exception as error:  # Each object store's client has its own exception classes.
            raise OSError(str(error) or type(error).__name__) from error

    def _fetch(self, index: int) -> None:
        file = self._file
        if file.is_stream:
            if self._source is None or self._next > index:
                self._open()
            # While blocks are kept it reads on, because an idle connection would be dropped.
            while self._take(1) and (self._next <= index or file.place(self._next - 1) >= 0):
                pass
            return
        if self._source is None:
            self._open()
        self._ahead = min(2 * self._ahead or 1, _MOST_AHEAD) if index == self._next else 1
        count, fetched = 1, file.place(index)
        while count < self._ahead and file.place(index + count) == fetched:
            count += 1
        self._source.seek(index * BLOCK)
        self._next = index
        self._take(count)

    def _is_past_end(self) -> bool:
        return self._file.length is not None and self._position >= self._file.length

    def _open(self) -> None:
        self._opened.close()
        filesystem, path = self._file.filesystem, self._file.path
        if self._file.is_stream:
            from aiohttp import ClientTimeout

            # The default limit of five minutes is for the whole request. Any size saves a HEAD.
            limit = ClientTimeout(total=None, sock_connect=30, sock_read=300)
            stream = filesystem.open(path, block_size=0, size=1, timeout=limit)
        elif filesystem.protocol == ("file", "local"):
            stream = Path(path).open("rb", buffering=0)  # noqa: SIM115
        else:
            stream = filesystem.open(path, cache_type="none")  # S3 would read 50 MB ahead.
        self._source, self._next = self._opened.enter_context(stream), 0

    def _take(self, count: int) -> bool:
        """Read the next blocks of the source. Returns False at its end."""
        parts, wanted = [], count * BLOCK
        while wanted and (part := self._source.read(wanted)):
            parts.append(part)
            wanted -= len(part)
        content = b"".join(parts)
        for start in range(0, len(content) + bool(wanted), BLOCK):
            block = content[start : start + BLOCK]
            self._file.add(self._next, block, self._scratch)
            if self._file.place(self._next) < 0:
                self._recent[self._next] = block
            self._next += 1
        for index in list(self._recent)[: -_MOST_AHEAD - 8]:
            del self._recent[index]
        return not wanted
