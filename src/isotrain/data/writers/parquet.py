"""Write Parquet, whose column types must be known before the first row is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain.data.table import Table
from isotrain.data.writers.text import to_bytes, to_cell

_ROW_GROUP_BYTES = 32 << 20
_ROW_GROUP_BATCHES = 2048
_NO_COMMON_TYPE = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


class ParquetWriter:
    def __init__(self, stream: IO[bytes], types: dict[str, pa.DataType | None]) -> None:
        """A type of None means that the column mixes types. It is written as text."""
        self._types = types
        self._schema = pa.schema(
            {name: pa.string() if kind is None else kind for name, kind in types.items()}
        )
        self.file = pq.ParquetWriter(stream, self._schema)
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0

    def write(self, columns: dict[str, list[Any]]) -> None:
        arrays = [_array(columns[name], kind) for name, kind in self._types.items()]
        self._waiting.append(pa.Table.from_arrays(arrays, schema=self._schema))
        self._waiting_bytes += self._waiting[-1].nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES or len(self._waiting) >= _ROW_GROUP_BATCHES:
            self.flush()

    def notes(self) -> list[str]:
        return []

    def flush(self) -> None:
        if self._waiting:
            self.file.write_table(pa.concat_tables(self._waiting))
        self._waiting, self._waiting_bytes = [], 0


@contextmanager
def parquet_writer(
    stream: IO[bytes], table: Table, added: dict[str, pa.DataType]
) -> Iterator[ParquetWriter]:
    writer = ParquetWriter(stream, {**_column_types(table), **added})
    with writer.file:
        yield writer
        writer.flush()


def _array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind is None:
        values = [None if value is None else to_bytes(to_cell(value)) for value in values]
        kind = pa.string()
    return pa.array(values, kind)


def _column_types(table: Table) -> dict[str, pa.DataType | None]:
    """Return each column's declared type, or else a type that can hold all of its values."""
    types = {name: table.arrow_types.get(name, pa.null()) for name in table.columns}
    undeclared = [name for name in table.columns if name not in table.arrow_types]
    widened = set()
    for rows in table.batches(1024) if undeclared else ():
        for name in undeclared:
            if (before := types[name]) is not None:
                types[name], differed = _widen(before, rows.columns[name])
                if differed:
                    widened.add(name)
    # A wider type may not fit an earlier value. For example, a float can't hold a long integer.
    for rows in table.batches(1024) if widened else ():
        for name in widened:
            try:
                _array(rows.columns[name], types[name])
            except _NO_COMMON_TYPE:
                types[name] = None
    for name in undeclared:
        if types[name] is not None and "struct<>" in str(types[name]):
            types[name] = None  # Parquet can't store an object with no fields.
    return types


def _widen(before: pa.DataType, values: list[Any]) -> tuple[pa.DataType | None, bool]:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and kinds != {int, float}:
        return None, False  # Arrow would turn True into 1.0, and text into bytes.
    try:
        found = pa.array(values).type
        schemas = [pa.schema({"column": kind}) for kind in (before, found)]
        wider = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _NO_COMMON_TYPE:
        return None, False
    return wider, before != found and pa.null() not in (before, found)
