"""Convert Arrow columns to Python values, and `ClassLabel` ids to their class names."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa

from isotrain.data.columns import list_names
from isotrain.data.table import Rows
from isotrain.errors import InputError


class ArrowColumns:
    def __init__(self, schema: pa.Schema, name: str) -> None:
        self._name = name
        self.names: list[str] = schema.names
        if repeated := [key for key, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"{name} has several columns called {repeated[0]!r}. Rename them.")
        self._classes = _class_names(schema)
        self._wrapped = {field.name for field in schema if _is_wrapped(field.type)}
        self.types = {
            field.name: field.type
            for field in schema
            if field.name not in self._classes and field.name not in self._wrapped
        }
        self.notes = []
        if self._classes:
            columns = list_names(list(self._classes))
            self.notes.append(f"{name}: class numbers in {columns} are read as their names.")

    def rows(
        self, batches: Iterable[pa.RecordBatch | pa.Table], names: Collection[str]
    ) -> Iterator[Rows]:
        start = 1
        for batch in batches:
            places = [f"{self._name}, row {row}" for row in range(start, start + batch.num_rows)]
            yield Rows({name: self._values(batch, name, places) for name in names}, places)
            start += batch.num_rows

    def _values(self, batch: pa.RecordBatch | pa.Table, name: str, places: list[str]) -> list[Any]:
        if batch.schema.get_field_index(name) < 0:
            return [None] * len(places)
        try:
            values: list[Any] = batch.column(name).to_pylist()
            if name in self._wrapped:
                values = [_unwrapped(value, batch.schema.field(name).type) for value in values]
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{places[0]} or soon after: can't read column {name!r} ({error}). "
                "Correct or remove that column."
            ) from None
        if (classes := self._classes.get(name)) is None:
            return values
        return [_named(value, classes, place) for value, place in zip(values, places, strict=True)]


def _is_wrapped(kind: pa.DataType) -> bool:
    """True if the type holds tensors, or objects that `datasets` stores as JSON text."""
    return isinstance(kind, pa.ExtensionType | pa.JsonType) or any(
        _is_wrapped(kind.field(index).type) for index in range(kind.num_fields)
    )


def _unwrapped(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_field"):
        return [_unwrapped(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _unwrapped(item, kind.field(key).type) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _named(value: Any, classes: list[str], place: str) -> Any:
    if isinstance(value, list):
        return [_named(item, classes, place) for item in value]
    if value is None or value < 0:  # `datasets` marks an unlabelled row with -1.
        return None
    if value >= len(classes):
        raise InputError(f"{place}: class {value} is out of range for {len(classes)} class names.")
    return classes[value]


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column, from the metadata of `datasets`."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    classes = {}
    for field in schema:
        feature, kind = features.get(field.name), field.type
        while isinstance(feature, list) or (isinstance(feature, dict) and "feature" in feature):
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
            kind = getattr(kind, "value_type", kind)
        is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if is_class and pa.types.is_integer(kind) and feature.get("names"):
            classes[field.name] = feature["names"]
    return classes
