"""Hash a user's data and code, so that a resumed run can tell whether they changed."""

import functools
import hashlib
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from isotrain.data.indexed import FILES, IndexedRows
from isotrain.events import Listener, Notice
from isotrain.workloads.custom.dataset import DatasetExamples

Summary = TypeVar("Summary")

SAMPLED_ROWS = 64
_MAX_DEPTH = 16
_PLAIN = (str, bytes, int, float, complex, type(None))


def content_hash(value: Any) -> str:
    digest = hashlib.sha256()
    for piece in _serialize(value, _MAX_DEPTH):
        digest.update(piece)
    return digest.hexdigest()


def is_sampled(dataset: Any) -> bool:
    """Whether `data_hash` reads only some of the rows."""
    return type(dataset) not in (IndexedRows, TensorDataset, list, tuple, Tensor, np.ndarray)


def data_hash(rows: DatasetExamples, emit: Listener) -> str:
    """Hash every row of a stored or in-memory dataset, or else the length and sampled rows."""
    dataset = rows.dataset
    if isinstance(dataset, IndexedRows):
        with (dataset.folder / FILES[0]).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if not is_sampled(dataset):
        return content_hash(dataset.tensors if type(dataset) is TensorDataset else dataset)
    sample = np.unique(np.linspace(0, len(rows) - 1, SAMPLED_ROWS).round().astype(int)).tolist()
    hashes = summarize_rows(rows, sample, content_hash, emit)
    return content_hash(len(rows) if hashes is None else [len(rows), hashes])


def summarize_rows(
    rows: DatasetExamples,
    sample: Sequence[int],
    summarize: Callable[[Any], Summary],
    emit: Listener,
) -> list[Summary] | None:
    """Summarise each row of `sample`, or return None if one differs when it is read again."""
    summaries = [summarize(rows.row(row)) for row in sample]
    for row, first in zip(sample, summaries, strict=True):
        if summarize(rows.row(row)) != first:
            emit(
                Notice(
                    f"Row {row} of {rows.name} differs when read twice from the same seeds, so "
                    "the result will depend on the worker count. Draw from random, numpy.random "
                    "or torch's global generator, not from a generator that the dataset keeps."
                )
            )
            return None
    return summaries


def code_hash(function: Any, *, values: bool = True) -> str:
    """Hash a function's bytecode and simple constants. The functions that it calls are left out.

    Without `values`, so are the variables that it reads, which may hold a rank or a local path.
    """
    while not values and isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if not values and isinstance(function, types.FunctionType):
        function = function.__code__
    return content_hash(_code_of(function))


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _code_of(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return _code_of(function.func), _plain_only(*function.args, *function.keywords.values())
    if isinstance(function, types.CodeType):
        return function.co_code, function.co_names, [*map(_code_of, function.co_consts)]
    if isinstance(function, types.MethodType):
        return _code_of(function.__func__)
    if isinstance(function, types.FunctionType):
        code = function.__code__
        empty = types.CellType()  # Reading an empty cell would raise ValueError.
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != empty]
        named = [
            function.__globals__[name] for name in code.co_names if name in function.__globals__
        ]
        return _code_of(code), _plain_only(*cells, *named, *(function.__defaults__ or ()))
    if callable(function):
        kind = function if isinstance(function, type) else type(function)
        methods = [value for value in vars(kind).values() if isinstance(value, types.FunctionType)]
        return kind.__qualname__, [_code_of(method.__code__) for method in methods]
    return _plain_only(function)


def _plain_only(*values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, _PLAIN)]


def _serialize(value: Any, depth: int) -> Iterator[bytes | memoryview]:
    if isinstance(value, _PLAIN):
        yield f"{value!r},".encode(errors="backslashreplace")
    elif isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        if value.layout == torch.strided and value.numel():
            flat = value.detach().cpu().contiguous().reshape(-1)
            yield flat.view(torch.uint8).numpy().data
    elif hasattr(value, "__array_interface__"):  # NumPy's arrays and numbers, and PIL's images.
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield from (
            _serialize(array.tolist(), depth - 1) if array.dtype.hasobject else [array.tobytes()]
        )
    elif depth <= 0:
        return
    elif isinstance(value, Mapping):
        yield from _serialize(sorted(value.items(), key=lambda item: repr(item[0])), depth)
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        if all(type(item) in _PLAIN for item in value):
            yield repr(list(value)).encode(errors="backslashreplace")
        else:
            for item in value:
                yield from _serialize(item, depth - 1)
    else:
        yield type(value).__name__.encode()
        if not callable(value):
            yield from _serialize(getattr(value, "__dict__", None), depth - 1)
