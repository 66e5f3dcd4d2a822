"""Write safetensors files one tensor at a time. The library's writer takes a whole file."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from zipfile import is_zipfile

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import load_file
from torch import Tensor

from isotrain.errors import InputError
from isotrain.models.source import Source, loading_weights
from isotrain.runs.slice_files import DTYPES
from isotrain.runs.storage import MODULE_FOLDER
from isotrain.system.memory import release_freed_memory

SHARD_BYTES = 5 * 10**9
_CHUNK_ELEMENTS = 1 << 22
_LARGE_BYTES = 1 << 18
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")


def write_weights(
    folder: Path,
    layout: Mapping[str, Tensor],
    tensors: Iterable[tuple[str, Tensor]],
    *,
    parameters: int | None = None,
    is_adapter: bool = False,
) -> None:
    """Write the files that `save_pretrained` would, from `tensors` in any order.

    `layout` has a meta tensor for each name, with its shape and the dtype to store it in.
    `parameters` is the model's size, for the index of a sharded model.
    """
    files = {"adapter_model.safetensors": list(layout)}
    if not is_adapter:  # peft reads no shards.
        split = split_torch_state_dict_into_shards(dict(layout), max_shard_size=SHARD_BYTES)
        files = split.filename_to_tensors
        if split.is_sharded:
            sizes = ({"total_parameters": parameters} if parameters else {}) | split.metadata
            index = {"metadata": sizes, "weight_map": split.tensor_to_filename}
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (folder / "model.safetensors.index.json").write_text(text, "utf-8")
    places = {
        name: (folder / file, offset)
        for file, names in files.items()
        for name, offset in _start_file(folder / file, {n: layout[n] for n in names}).items()
    }
    for name, values in tensors:
        assert values.shape == layout[name].shape, f"{name} changed its shape"
        path, offset = places.pop(name)
        with path.open("r+b") as file:
            file.seek(offset)
            for chunk in _chunks(name, values, layout[name].dtype):
                file.write(chunk)
        del values  # Or it would be held while the next one is computed.
        if layout[name].nbytes >= _LARGE_BYTES:
            release_freed_memory()
    assert not places, f"{next(iter(places))} was not written"


def read_weights(source: Source) -> dict[str, Tensor]:
    """Memory-map the tensors of a model or an adapter, under the names that its files use."""
    tensors: dict[str, Tensor] = {}
    with loading_weights(source.name):
        for path in source.weight_files():
            if path.suffix == ".bin":
                # torch can't map its first format, which is not a zip file.
                tensors |= torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
            else:
                tensors |= load_file(path)
    return tensors


def copy_files(source: Path, destination: Path, *, weights: bool = True) -> None:
    for file in source.iterdir():
        if file.is_dir() and MODULE_FOLDER.fullmatch(file.name):
            shutil.copytree(file, destination / file.name, copy_function=shutil.copyfile)
        elif file.is_file() and (weights or not file.name.endswith(_WEIGHT_SUFFIXES)):
            shutil.copyfile(file, destination / file.name)


def _start_file(path: Path, layout: Mapping[str, Tensor]) -> dict[str, int]:
    """Write the header, and return where each tensor's bytes go."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end, types = {}, 0, list(_TYPE_NAMES)
    for name in sorted(layout, key=lambda name: (types.index(layout[name].dtype), name)):
        tensor = layout[name]
        offsets[name], end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offsets[name], end],
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + offset for name, offset in offsets.items()}


def _chunks(name: str, values: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    """Convert a piece at a time, so that a memory-mapped tensor is never copied whole."""
    for piece in values.detach().reshape(-1).split(_CHUNK_ELEMENTS) if values.numel() else ():
        stored = piece.to(dtype).contiguous()
        narrows = dtype != piece.dtype and torch.finfo(dtype).max < torch.finfo(piece.dtype).max
        if narrows and (lost := piece[stored.isinf() & piece.isfinite()]).numel():
            remedy = "bf16 or fp32" if dtype == torch.float16 else "fp32"
            raise InputError(
                f"{name} holds {float(lost[0]):,.6g}, and the largest value of that --dtype is "
                f"{torch.finfo(dtype).max:,.6g}. Use --dtype {remedy}."
            )
        yield stored.view(torch.uint8).numpy().data
