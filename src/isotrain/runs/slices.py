"""A checkpoint's tensors: slices in safetensors files, read back by byte range."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from isotrain.runs.checkpoints import Checkpoint, DamagedCheckpointError, FileEntry
from isotrain.runs.state import Slice
from isotrain.runs.storage import Folder

# A file is built in memory, so this bounds what a save or a read needs beyond the state itself.
_FILE_BYTES = 32 << 20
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


def write_slices(folder: Folder, slices: Iterable[Slice]) -> dict[str, FileEntry]:
    """Write `slices` to files named by their checksum, so that workers' names can't collide."""
    files: dict[str, FileEntry] = {}
    for batch in _fill_files(slices):
        content = _as_safetensors(batch)
        checksum = hashlib.sha256(content).hexdigest()
        name = f"{checksum[:20]}.safetensors"
        folder.write(name, content)
        files[name] = {"bytes": len(content), "sha256": checksum}
    return files


def _as_safetensors(slices: list[Slice]) -> memoryview:
    """Serialise here, because safetensors' writer holds the GIL and would stall training."""
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    shapes = json.dumps({s.name: s.shape for s in slices})
    header: dict[str, object] = {"__metadata__": {"shapes": shapes}}
    parts, offset = [], 0
    # The widest types go first, so that each tensor is aligned with no gap before it.
    for s in sorted(slices, key=lambda s: -s.values.element_size()):
        header[f"{s.name}/{s.part}/{s.start}"] = {
            "dtype": dtype_names[s.values.dtype],
            "shape": [s.values.numel()],
            "data_offsets": [offset, offset + s.values.nbytes],
        }
        parts.append(s.values.contiguous().view(torch.uint8).numpy())
        offset += s.values.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)
    return np.concatenate([start, *parts]).data


def _fill_files(slices: Iterable[Slice]) -> Iterator[list[Slice]]:
    batch: list[Slice] = []
    size = 0
    for whole in slices:
        most = _FILE_BYTES // whole.values.element_size()
        for offset in range(0, whole.values.numel(), most):
            values = whole.values[offset : offset + most]
            if batch and size + values.nbytes > _FILE_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(replace(whole, start=whole.start + offset, values=values))
            size += values.nbytes
    if batch:
        yield batch


@dataclass(frozen=True)
class _Stored:
    file: str
    byte_offset: int
    dtype: torch.dtype
    start: int
    stop: int


class SliceReader:
    """Reads any range of any tensor, however it was sharded when it was saved.

    safetensors' own reader opens local files only, so the headers are parsed here.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        self._stored: dict[str, dict[str, list[_Stored]]] = defaultdict(lambda: defaultdict(list))
        self.optimizer_steps = checkpoint.optimizer_steps
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in checkpoint.files:
            data_start = 8 + int.from_bytes(self._folder.read(file, 0, 8), "little")
            header = json.loads(self._folder.read(file, 8, data_start))
            shapes = json.loads(header.pop("__metadata__")["shapes"])
            self.shapes |= {name: tuple(shape) for name, shape in shapes.items()}
            for key, entry in header.items():
                name, part, start = key.rsplit("/", 2)
                offset, dtype = data_start + entry["data_offsets"][0], DTYPES[entry["dtype"]]
                stored = _Stored(file, offset, dtype, int(start), int(start) + entry["shape"][0])
                self._stored[name][part].append(stored)

    def parts(self, name: str) -> list[str]:
        return sorted(self._stored[name])

    def read(self, name: str, part: str, start: int, stop: int) -> Tensor:
        pieces = self._stored[name].get(part, [])
        values = torch.empty(stop - start, dtype=pieces[0].dtype if pieces else torch.float32)
        filled = 0
        for piece in pieces:
            low, high = max(start, piece.start), min(stop, piece.stop)
            if low < high:
                size = piece.dtype.itemsize
                first_byte = piece.byte_offset + (low - piece.start) * size
                content = self._folder.read(
                    piece.file, first_byte, first_byte + (high - low) * size
                )
                target = values[low - start : high - start].view(torch.uint8).numpy()
                target.data[:] = content
                filled += high - low
        if filled != stop - start:
            raise DamagedCheckpointError(self._folder, f"{part} of {name} is incomplete")
        return values
