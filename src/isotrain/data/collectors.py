"""Collect predictions in the same kind of Python object as the input, such as a DataFrame."""

from typing import Any

import pyarrow as pa

from isotrain.data.sources import is_a
from isotrain.data.table import Table, by_row
from isotrain.data.views import Subset


class Collector:
    """For a DataFrame or a dataset, gives the same type. For anything else, a list of dicts."""

    def __init__(self, source: Any, table: Table, added: dict[str, pa.DataType]) -> None:
        if isinstance(table, Subset) and is_a(source, "pandas", "DataFrame"):
            source = source[table.mask]
        elif isinstance(table, Subset) and is_a(source, "datasets", "Dataset"):
            source = source.select(table.mask.nonzero()[0])
        self._source, self._added, self._types = source, added, {**table.arrow_types, **added}
        self._parts: list[Any] = []

    def write(self, columns: dict[str, list[Any]]) -> None:
        if is_a(self._source, "ray.data", "Dataset"):
            import ray

            # Ray's object store spills to disk when it is full.
            self._parts.append(ray.put(self._block(columns)))
        elif is_a(self._source, "pandas", "DataFrame") or is_a(self._source, "datasets", "Dataset"):
            # Keep only the added columns, so that the input keeps its index and column types.
            self._parts.append(self._block({name: columns[name] for name in self._added}))
        else:
            self._parts += by_row(columns)

    def result(self) -> Any:
        if is_a(self._source, "ray.data", "Dataset"):
            import ray.data

            dataset = ray.data.from_arrow_refs(self._parts)
            dataset.context.execution_options.preserve_order = True
            return dataset
        if is_a(self._source, "pandas", "DataFrame"):
            return self._source.assign(**pa.concat_tables(self._parts).to_pydict())
        if is_a(self._source, "datasets", "Dataset"):
            import datasets

            added = datasets.Dataset(pa.concat_tables(self._parts))
            return datasets.concatenate_datasets([self._source, added], axis=1)
        return self._parts

    def _block(self, columns: dict[str, list[Any]]) -> pa.Table:
        return pa.table({name: pa.array(v, self._types.get(name)) for name, v in columns.items()})
