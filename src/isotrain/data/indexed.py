"""Give any dataset random access, by writing its rows to disk once and memory-mapping them."""

import copy
import io
import os
import pickle
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.split_names import splits_in
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.sources import is_a, open_table
from isotrain.data.spool import Spool
from isotrain.data.table import Table, by_row
from isotrain.errors import InputError
from isotrain.system.files import writing

FILES = _ROWS, _ENDS = "rows", "ends"
_ROWS_PER_READ = 1024


class IndexedRows(Sequence[Any]):
    """A map-style dataset. Pickling it, as for a DataLoader worker, copies only its path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ends = np.memmap(folder / _ENDS, "<i8", mode="r")
        self._rows = np.memmap(folder / _ROWS, "u1", mode="r") if len(self) else None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[position] for position in row]
        assert self._rows is not None
        return pickle.loads(self._rows[self._ends[row] : self._ends[row + 1]].data)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedRows, (self.folder,)


def owning(folder: Path, cleanup: ExitStack) -> IndexedRows:
    """Open the rows in `folder`, and close `cleanup` when they are garbage-collected."""
    rows, owner = IndexedRows(folder), os.getpid()
    weakref.finalize(rows, lambda: cleanup.close() if os.getpid() == owner else None)
    return rows


def write_rows(
    dataset: Any, folder: Path, name: str, say: Callable[[str], None] | None = None
) -> None:
    rows = rows_of(dataset, name, say)
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(exist_ok=True)
            files = [stack.enter_context((folder / file).open("wb")) for file in FILES]
            files[1].write(bytes(8))
        for number, row in enumerate(rows):
            try:
                content = pickled_row(row)
            except (pickle.PicklingError, TypeError) as error:
                raise InputError(
                    f"Row {number} of {name} can't be stored: {error}. Use only plain values, "
                    "arrays and tensors."
                ) from error
            with writing(folder):
                files[0].write(content)
                files[1].write(files[0].tell().to_bytes(8, "little"))
        with writing(folder):
            stack.close()


def _open_for_code(source: Any, name: str, say: Callable[[str], None] | None) -> Table:
    """Open data for a user's own code. A `name` such as "eval_data" selects a held-out split."""
    split = HELD_OUT if set(splits_in(name)) - {"train"} else None
    table = open_table(source, split=split, purpose=Purpose(has_options=False, spool=Spool()))
    if say:
        for note in table.notes:
            # The options that a note advises, after a semicolon, are those of the built-in tasks.
            say(re.sub(r"; [^;]*--.*", ".", note))
    return table


def rows_of(dataset: Any, name: str, say: Callable[[str], None] | None = None) -> Iterable[Any]:
    if is_ray_data(dataset):
        return _ray_rows(dataset, name)
    if is_a(dataset, "pandas", "DataFrame") or isinstance(dataset, str | os.PathLike):
        batches = _open_for_code(dataset, name, say).batches(_ROWS_PER_READ)
        return (row for batch in batches for row in by_row(batch.columns))
    if isinstance(dataset, Mapping):
        raise InputError(
            f"{name} is a {type(dataset).__name__}, and not rows. For a DatasetDict, give one "
            "split. For a dict of columns, give pandas.DataFrame(data)."
        )
    if is_map_style(dataset):
        return (dataset[row] for row in range(len(dataset)))
    if isinstance(dataset, Iterable):
        return dataset
    raise InputError(
        f"{name} is a {type(dataset).__name__}. Give a Ray Dataset, a path, a pandas DataFrame, "
        "or anything with __len__ and __getitem__."
    )


def is_map_style(dataset: Any) -> bool:
    streams = isinstance(dataset, torch.utils.data.IterableDataset)
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not streams


def is_ray_data(dataset: Any) -> bool:
    return is_a(dataset, "ray.data", "Dataset", "DataIterator")


def pickled_row(row: Any) -> bytes:
    buffer = io.BytesIO()
    _RowPickler(buffer).dump(row)
    return buffer.getvalue()


class _RowPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # A row of a tensor is a view, and plain pickling would store the whole tensor with it.
        if type(value) is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().cpu().contiguous().reshape(-1)
            content = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
            return _tensor, (content, value.dtype, tuple(value.shape))
        return super().reducer_override(value)


def _tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not content:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape)


def _ray_rows(dataset: Any, name: str) -> Iterator[dict[str, Any]]:
    import ray
    import ray.data

    if not ray.is_initialized():  # Ray Data would start a new cluster that lacks the data.
        raise InputError(
            f"{name} is a Ray Dataset, but this process is not connected to Ray. Give it to "
            "isotrain.launch as datasets={name: dataset}, while the Ray that made it is running, "
            "and read it with current_worker().dataset(name)."
        )
    if hasattr(dataset, "world_size"):
        raise InputError(
            f"Ray Train has split {name} between the workers, which drops rows and loses their "
            "order. Give TorchTrainer dataset_config=ray.train.DataConfig(datasets_to_split=[])."
        )
    context = dataset.context if isinstance(dataset, ray.data.Dataset) else dataset.get_context()
    before = context.execution_options, context.enable_progress_bars
    context.execution_options, context.enable_progress_bars = copy.copy(before[0]), False
    context.execution_options.preserve_order = True
    try:
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for start in range(0, block.num_rows, _ROWS_PER_READ):
                part = block.slice(start, _ROWS_PER_READ)
                yield from by_row({column: _values(part[column]) for column in part.column_names})
    finally:
        context.execution_options, context.enable_progress_bars = before


def _values(column: Any) -> list[Any]:
    """Convert an Arrow column to Python values, or to NumPy arrays if it holds tensors."""
    if "tensor" in getattr(column.type, "extension_name", ""):
        chunks = (
            chunk.to_numpy_ndarray() if hasattr(chunk, "to_numpy_ndarray") else chunk.to_numpy()
            for chunk in column.chunks
        )
        return [np.array(value) for chunk in chunks for value in chunk]
    return list(column.to_pylist())
