"""Stream a worker's slices into a few safetensors files, whose headers hold the checksums."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from isotrain.runs.checkpoints import FileEntry
from isotrain.runs.state import Slice
from isotrain.runs.storage import Folder
from isotrain.system import progress

CHUNK_BYTES = 256 << 10
"""Each slice has a checksum for each piece of this size, so it is the least that a read fetches."""
CHECKSUM_DIGITS = 8
_MOST_FILES = 4
_SMALLEST_FILE_BYTES = 256 << 20
_PIECE_BYTES = 4 << 20
DTYPES = {
    "I64": torch.int64,
    "F64": torch.float64,
    "F32": torch.float32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""safetensors' names for the types, in the order in which it stores them."""
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_slices(folder: Folder, slices: Iterable[Slice]) -> dict[str, FileEntry]:
    """Write `slices` to files named by their checksum, so that workers' names can't collide."""
    with ThreadPoolExecutor(_MOST_FILES) as threads:
        return dict(threads.map(partial(_write_file, folder), split_into_files(slices)))


def split_into_files(slices: Iterable[Slice]) -> list[list[Slice]]:
    """A large share gets several files, because one connection to a store is slow."""
    slices = [each for each in slices if each.values.numel() or 0 in each.shape]
    total = sum(each.values.nbytes for each in slices)
    enough = max(_SMALLEST_FILE_BYTES, -(-total // _MOST_FILES))
    files: list[list[Slice]] = []
    size = enough
    for each in slices:
        if size >= enough:
            files.append([])
            size = 0
        files[-1].append(each)
        size += each.values.nbytes
    return files


def chunk_checksums(content: memoryview, chunk_bytes: int) -> str:
    checksums = []
    for start in range(0, len(content), chunk_bytes):
        checksums.append(f"{zlib.crc32(content[start : start + chunk_bytes]):0{CHECKSUM_DIGITS}x}")
        progress.advance()
    return "".join(checksums)


def _write_file(folder: Folder, slices: list[Slice]) -> tuple[str, FileEntry]:
    """safetensors' own writer would build the file in memory, and hold the GIL meanwhile."""
    # The widest types go first, so that each tensor is aligned with no gap before it.
    slices = sorted(slices, key=lambda each: -each.values.element_size())
    contents = [_bytes_of(each.values) for each in slices]
    header = _header(slices, contents)

    def pieces() -> Iterator[bytes | memoryview]:
        yield header
        for content in contents:
            for start in range(0, len(content), _PIECE_BYTES):
                yield content[start : start + _PIECE_BYTES]

    checksum, size = hashlib.sha256(header).hexdigest(), len(header) + sum(map(len, contents))
    name = f"{checksum[:20]}.safetensors"
    folder.write_pieces(name, size, pieces)
    return name, {"bytes": size, "header_bytes": len(header), "sha256": checksum}


def _bytes_of(values: torch.Tensor) -> memoryview:
    # An empty tensor may have a stride that `view` refuses.
    return values.contiguous().view(torch.uint8).numpy().data if len(values) else memoryview(b"")


def _header(slices: list[Slice], contents: list[memoryview]) -> bytes:
    tensors, checksums, offset = {}, {}, 0
    for each, content in zip(slices, contents, strict=True):
        key = f"{each.name}/{each.part}/{each.start}"
        tensors[key] = {
            "dtype": _DTYPE_NAMES[each.values.dtype],
            "shape": [each.values.numel()],
            "data_offsets": [offset, offset + len(content)],
        }
        checksums[key] = chunk_checksums(content, CHUNK_BYTES)
        offset += len(content)
    shapes = {each.name: each.shape for each in slices}
    notes = {"shapes": shapes, "chunk_bytes": CHUNK_BYTES, "crc32": checksums}
    metadata = {name: json.dumps(value) for name, value in notes.items()}
    text = json.dumps({"__metadata__": metadata} | tensors).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
