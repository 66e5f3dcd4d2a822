"""Collect predictions in the same kind of Python object as the input, such as a DataFrame."""

from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa

from isotrain.data.sources import is_a
from isotrain.data.table import Table, by_row


class Collector(ABC):
    def __init__(self, source: Any, table: Table, added: dict[str, pa.DataType]) -> None:
        self._source, self._table, self._added = source, table, added
        self._parts: list[Any] = []

    @abstractmethod
    def write(self, columns: dict[str, list[Any]]) -> None: ...

    @abstractmethod
    def result(self) -> Any: ...


class _Records(Collector):
    def write(self, columns: dict[str, list[Any]]) -> None:
        self._parts += by_row(columns)

    def result(self) -> list[dict[str, Any]]:
        return self._parts


class _AddedColumns(Collector):
    """Collects only the added columns, so that the input keeps its index and column types."""

    def write(self, columns: dict[str, list[Any]]) -> None:
        self._parts.append(pa.table({n: pa.array(columns[n], t) for n, t in self._added.items()}))


class _Frame(_AddedColumns):
    def result(self) -> Any:
        return self._source.assign(**pa.concat_tables(self._parts).to_pydict())


class _Dataset(_AddedColumns):
    def result(self) -> Any:
        import datasets

        added = datasets.Dataset(pa.concat_tables(self._parts))
        return datasets.concatenate_datasets([self._source, added], axis=1)


class _RayDataset(Collector):
    """Puts each batch in Ray's object store, which spills to disk when it is full."""

    def write(self, columns: dict[str, list[Any]]) -> None:
        import ray

        types = {**self._table.arrow_types, **self._added}
        block = pa.table({name: pa.array(v, types.get(name)) for name, v in columns.items()})
        self._parts.append(ray.put(block))

    def result(self) -> Any:
        import ray.data

        dataset = ray.data.from_arrow_refs(self._parts)
        dataset.context.execution_options.preserve_order = True
        return dataset


def collector_for(source: object, table: Table, added: dict[str, pa.DataType]) -> Collector:
    """Choose by the type of `source`. All but DataFrames and datasets give a list of dicts."""
    if is_a(source, "pandas", "DataFrame"):
        return _Frame(source, table, added)
    if is_a(source, "datasets", "Dataset"):
        return _Dataset(source, table, added)
    if is_a(source, "ray.data", "Dataset"):
        return _RayDataset(source, table, added)
    return _Records(source, table, added)
