"""Read a checkpoint's tensors by byte range, and check each chunk as it arrives."""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.runs.checkpoints import Checkpoint, DamagedCheckpointError
from isotrain.runs.slice_files import CHECKSUM_DIGITS, CHUNK_BYTES, DTYPES, chunk_checksums
from isotrain.runs.storage import READ_BYTES, READS_AT_ONCE


class Range(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor."""

    name: str
    part: str
    start: int
    stop: int


@dataclass(frozen=True)
class StoredSlice:
    """What a file's header says of one slice."""

    elements: Range
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: str
    offset: int
    chunk_bytes: int
    checksums: str


def read_headers(checkpoint: Checkpoint, share: int = 0, shares: int = 1) -> list[StoredSlice]:
    """Check the size and header of every `shares`-th file, starting with file number `share`."""
    with ThreadPoolExecutor(READS_AT_ONCE) as threads:
        files = sorted(checkpoint.files)[share::shares]
        headers = threads.map(partial(_read_header, checkpoint), files)
        return [stored for header in headers for stored in header]


def _read_header(checkpoint: Checkpoint, file: str) -> list[StoredSlice]:
    entry, folder = checkpoint.files[file], checkpoint.folder
    with _expecting(checkpoint, file):
        if (size := folder.size(file)) != entry["bytes"]:
            reason = f"{file} has {size} bytes and should have {entry['bytes']}"
            raise DamagedCheckpointError(folder, reason)
        # Format 1 has one checksum for a whole file, of at most 32 MiB of data.
        content = folder.read_exactly(file, 0, entry.get("header_bytes", size))
    if hashlib.sha256(content).hexdigest() != entry["sha256"]:
        raise DamagedCheckpointError(folder, f"{file} doesn't match its checksum")
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:data_start])
    notes = {name: json.loads(text) for name, text in header.pop("__metadata__").items()}
    chunk_bytes, slices = notes.get("chunk_bytes", CHUNK_BYTES), []
    for key, tensor in header.items():
        name, part, start = key.rsplit("/", 2)
        low, high = (data_start + offset for offset in tensor["data_offsets"])
        if "header_bytes" in entry:
            checksums = notes["crc32"][key]
        else:
            checksums = chunk_checksums(memoryview(content)[low:high], chunk_bytes)
        elements = Range(name, part, int(start), int(start) + tensor["shape"][0])
        shape, dtype = tuple(notes["shapes"][name]), DTYPES[tensor["dtype"]]
        slices.append(StoredSlice(elements, shape, dtype, file, low, chunk_bytes, checksums))
    return slices


class _Chunk(NamedTuple):
    file: str
    offset: int
    end: int
    checksum: int
    skipped: int
    """How many of its first bytes are not wanted."""
    target: memoryview


class SliceReader:
    """Reads any range of any tensor, however it was sharded when it was saved.

    safetensors' own reader opens local files only, so the headers are parsed here.
    """

    def __init__(self, checkpoint: Checkpoint, headers: Iterable[StoredSlice] | None = None):
        self.checkpoint = checkpoint
        self.optimizer_steps = checkpoint.optimizer_steps
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._stored: dict[str, dict[str, list[StoredSlice]]] = defaultdict(dict)
        for stored in read_headers(checkpoint) if headers is None else headers:
            name, part, *_ = stored.elements
            self.shapes[name] = stored.shape
            self._stored[name].setdefault(part, []).append(stored)

    def parts(self, name: str) -> list[str]:
        return sorted(self._stored[name])

    def read(self, name: str, part: str, start: int, stop: int) -> Tensor:
        return self.read_many([Range(name, part, start, stop)])[0]

    def read_many(self, ranges: Iterable[Range]) -> list[Tensor]:
        """Read the ranges together, so that those which are neighbours in a file share requests."""
        tensors, chunks = [], []
        for wanted in ranges:
            slices = self._stored[wanted.name].get(wanted.part, [])
            dtype = slices[0].dtype if slices else torch.float32
            values = torch.empty(wanted.stop - wanted.start, dtype=dtype, device="cpu")
            own = [chunk for stored in slices for chunk in _chunks(stored, wanted, values)]
            if sum(len(chunk.target) for chunk in own) != values.nbytes:
                reason = f"{wanted.part} of {wanted.name} is incomplete"
                raise DamagedCheckpointError(self.checkpoint.folder, reason)
            tensors.append(values)
            chunks += own
        with ThreadPoolExecutor(READS_AT_ONCE) as threads:
            list(threads.map(self._fetch, _requests(chunks)))
        return tensors

    def _fetch(self, chunks: list[_Chunk]) -> None:
        folder, file, first = self.checkpoint.folder, chunks[0].file, chunks[0].offset
        with _expecting(self.checkpoint, file):
            fetched = memoryview(folder.read_exactly(file, first, chunks[-1].end))
        for chunk in chunks:
            content = fetched[chunk.offset - first : chunk.end - first]
            if zlib.crc32(content) != chunk.checksum:
                raise DamagedCheckpointError(folder, f"{file} doesn't match its checksum")
            chunk.target[:] = content[chunk.skipped : chunk.skipped + len(chunk.target)]


def _chunks(stored: StoredSlice, wanted: Range, values: Tensor) -> Iterator[_Chunk]:
    """The chunks of `stored` that overlap `wanted`, each with its place in `values`."""
    held, width, step = stored.elements, stored.dtype.itemsize, stored.chunk_bytes
    # These are bytes from the start of the stored slice.
    size, origin = (held.stop - held.start) * width, (wanted.start - held.start) * width
    low, high = max(origin, 0), min(origin + values.nbytes, size)
    if low >= high:
        return
    target = values.view(torch.uint8).numpy().data
    for start in range(low - low % step, high, step):
        first, end, digit = (
            max(start, low),
            min(start + step, size),
            start // step * CHECKSUM_DIGITS,
        )
        yield _Chunk(
            stored.file,
            stored.offset + start,
            stored.offset + end,
            int(stored.checksums[digit : digit + CHECKSUM_DIGITS], 16),
            first - start,
            target[first - origin : min(end, high) - origin],
        )


def _requests(chunks: list[_Chunk]) -> list[list[_Chunk]]:
    runs: list[list[_Chunk]] = []
    for chunk in sorted(chunks, key=lambda chunk: (chunk.file, chunk.offset)):
        follows = runs and (runs[-1][-1].file, runs[-1][-1].end) == (chunk.file, chunk.offset)
        if follows and chunk.end - runs[-1][0].offset <= READ_BYTES:
            runs[-1].append(chunk)
        else:
            runs.append([chunk])
    return runs


@contextmanager
def _expecting(checkpoint: Checkpoint, file: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpointError(checkpoint.folder, f"{file} is missing") from None
