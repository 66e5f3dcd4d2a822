"""Read Parquet, one batch at a time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from isotrain.config.reading import Reading
from isotrain.data.readers.arrow import ArrowColumns
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.combined import resized
from isotrain.data.table import Rows
from isotrain.errors import InputError


class ParquetTable(FileTable):
    def __init__(self, file: DataFile, reading: Reading, expected: Sequence[str]) -> None:
        super().__init__(file, reading, expected)
        with self._open() as parquet:
            self._arrow = ArrowColumns(parquet.schema_arrow, self.name)
            self.row_count = parquet.metadata.num_rows
        self.columns = self._arrow.names
        self.arrow_types = self._arrow.types
        self.notes += self._arrow.notes

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        with self._open(len(names)) as parquet:
            batches = parquet.iter_batches(size, columns=list(names), use_threads=False)
            yield from resized(self._arrow.rows(batches, names), size)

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
