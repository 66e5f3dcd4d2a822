"""Read Parquet, one batch at a time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain.config.reading import Reading
from isotrain.data.readers.arrow import ArrowColumns
from isotrain.data.readers.base import DataFile, in_groups
from isotrain.data.readers.combined import resized
from isotrain.data.readers.streamed import StreamedTable
from isotrain.data.table import Rows
from isotrain.errors import InputError

_COLUMNS_AT_ONCE = 256


class ParquetTable(StreamedTable):
    """The footer gives the columns, so all that is left for the end of a pass is the hash."""

    has_head = False

    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        with self._open() as parquet:
            self._arrow = ArrowColumns(parquet.schema_arrow, self.name)
            self.row_count = parquet.metadata.num_rows
        self.columns = self._arrow.names
        self.arrow_types = self._arrow.types
        self.notes += self._arrow.notes
        self.begin()

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        with self._open(len(names)) as parquet:
            yield from resized(self._arrow.rows(_read(parquet, list(names), size), names), size)

    @contextmanager
    def _open(self, columns: int = 1) -> Iterator[pq.ParquetFile]:
        with self.file.open() as stream:
            try:
                # Without a buffer size, Arrow reads a whole row group of each column at once.
                buffer = min(1 << 20, (1 << 25) // max(columns, 1))
                yield pq.ParquetFile(stream, buffer_size=buffer, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise InputError(
                    f"{self.name} is not a whole Parquet file ({str(error).strip()}). "
                    "Copy or write it again."
                ) from None


def _read(parquet: pq.ParquetFile, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
    """Arrow holds a page of each column that it reads. So a wide file's first batch, which is all
    that a look at its columns needs, is read a few columns at a time."""
    read, done = partial(parquet.iter_batches, size, use_threads=False), 0
    if len(names) > _COLUMNS_AT_ONCE and parquet.metadata.num_rows:
        parts = [next(read(columns=some)) for some in in_groups(names, _COLUMNS_AT_ONCE)]
        done = min(part.num_rows for part in parts)
        yield pa.record_batch({n: part[n][:done] for part in parts for n in part.schema.names})
    for batch in read(columns=names):
        if batch.num_rows > done:
            yield batch.slice(done)
        done = max(done - batch.num_rows, 0)
