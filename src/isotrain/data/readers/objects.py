"""Read Python objects as tables: lists, DataFrames, `datasets` Datasets and Ray Datasets."""

import hashlib
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from PIL.Image import Image

from isotrain.data.readers.base import check_column_count, check_nesting
from isotrain.data.readers.combined import resized
from isotrain.data.table import Rows, Table
from isotrain.data.values import excerpt
from isotrain.errors import InputError

_SCALARS = {str, int, float, bool, type(None)}


class ObjectTable(Table):
    """A table with no file to hash, so its fingerprint comes from its values."""

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    @abstractmethod
    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]: ...

    def fingerprint_of(self, names: Collection[str]) -> str:
        """Hash only these columns, since turning every cell of a wide table into text is slow."""
        digest = hashlib.sha256(ascii(sorted(names)).encode())
        for rows in self.batches_of(sorted(names), 256):
            digest.update(ascii(rows.columns).encode())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        return self.fingerprint_of(self.columns)

    def _places(self, start: int, count: int) -> list[str]:
        return [f"{self.name}, row {row}" for row in range(start + 1, start + count + 1)]

    def _use_schema(self, schema: Any) -> None:
        from isotrain.data.readers.arrow import ArrowColumns

        self._arrow = ArrowColumns(schema, self.name)
        self.columns = self._arrow.names
        self.arrow_types = self._arrow.types
        self.notes = self._arrow.notes


class ListTable(ObjectTable):
    """A list of strings or of PIL images, or a list of dicts with one dict per row."""

    def __init__(self, items: Sequence[Any]) -> None:
        if items and isinstance(items[0], Image):
            items = [{"image": item} for item in items]
        self.name, self.notes, self._items = "the list", [], items
        self._texts = not (items and isinstance(items[0], Mapping))
        keys: dict[Any, Any] = {"text": None} if self._texts else {}
        for row, item in enumerate(items, 1):
            if not isinstance(item, str | None if self._texts else Mapping):
                raise InputError(
                    f"{self.name}, row {row}: found {excerpt(item)}. Give a list of texts, a list "
                    "of dicts, or a list of pathlib.Path objects."
                )
            if isinstance(item, Mapping):
                keys.update(item)
                if not _SCALARS.issuperset(map(type, item.values())):
                    check_nesting(item, f"{self.name}, row {row}")
        self._keys = list(keys)
        self.columns = _column_names(self._keys, self.name)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        keys = dict(zip(self.columns, self._keys, strict=True))
        for start in range(0, len(self._items), size):
            items = self._items[start : start + size]
            columns = {
                name: list(items) if self._texts else [_plain(row.get(keys[name])) for row in items]
                for name in names
            }
            yield Rows(columns, self._places(start, len(items)))


class FrameTable(ObjectTable):
    def __init__(self, frame: Any) -> None:
        self.name, self.notes, self._frame = "the frame", [], frame
        self.columns = _column_names(list(frame.columns), self.name)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        position_of = {name: position for position, name in enumerate(self.columns)}
        for start in range(0, len(self._frame), size):
            part = self._frame.iloc[start : start + size].iloc[:, [position_of[n] for n in names]]
            columns = {
                name: [
                    None if missing else _plain(value)
                    for value, missing in zip(series.tolist(), series.isna().tolist(), strict=True)
                ]
                for name, (_, series) in zip(names, part.items(), strict=True)
            }
            yield Rows(columns, self._places(start, len(part)))


class DatasetTable(ObjectTable):
    """A `datasets.Dataset`."""

    def __init__(self, dataset: Any, name: str = "the dataset") -> None:
        self.name = name
        if dataset.format["type"] == "custom":
            raise InputError(
                f"{name} has a transform, which isotrain would not apply. Use `map` instead of "
                "`with_transform`."
            )
        self._dataset = dataset.with_format("arrow")
        self._use_schema(dataset.features.arrow_schema)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        return resized(self._arrow.rows(self._dataset.iter(size), names), size)


class RayTable(ObjectTable):
    """A Ray Dataset, materialised once so that every pass reads the same rows."""

    def __init__(self, dataset: Any) -> None:
        import pyarrow as pa

        self.name = "the Ray dataset"
        # By default, Ray Data returns blocks in the order in which they finish.
        options = dataset.context.execution_options
        before, options.preserve_order = options.preserve_order, True
        try:
            held = dataset.materialize()
            self._blocks = held.to_arrow_refs()
        finally:
            options.preserve_order = before
        # A block may lack a column, or have another type for it.
        schemas = {block.schema.remove_metadata(): None for block in self._fetch()}
        fields: dict[str, Any] = {}
        for field in (field for schema in schemas for field in schema):
            same = fields.get(field.name, field.type) == field.type
            fields[field.name] = field.type if same else pa.null()
        self._use_schema(pa.schema(fields))
        self.arrow_types = {
            name: kind for name, kind in self.arrow_types.items() if kind != pa.null()
        }

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        slices = (
            block.slice(start, size)
            for block in self._fetch()
            for start in range(0, block.num_rows, size)
        )
        return resized(self._arrow.rows(slices, names), size)

    def _fetch(self) -> Iterator[Any]:
        import ray

        return (ray.get(block) for block in self._blocks)


def _plain(value: Any) -> Any:
    """Convert NumPy scalars and arrays, at any depth, to Python values."""
    if type(value) in _SCALARS:
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value


def _column_names(keys: list[Any], name: str) -> list[str]:
    check_column_count(len(keys), name)
    names = [str(key) for key in keys]
    if len(set(names)) < len(names):
        repeated = next(key for key in names if names.count(key) > 1)
        raise InputError(f"{name} has several columns called {repeated!r}. Rename them.")
    return names
