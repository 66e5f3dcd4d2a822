"""Write a table's rows, with columns added, as CSV, TSV, JSON Lines, Parquet or a workbook."""

import gzip
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, Any, Protocol, cast

from isotrain.data.table import Table
from isotrain.data.writers.staging import check_writable, staged
from isotrain.data.writers.text import DelimitedWriter, JsonLinesWriter
from isotrain.errors import InputError
from isotrain.events import Listener, Notice

if TYPE_CHECKING:
    import pyarrow as pa

_TEXT_EXTENSIONS = (".csv", ".tsv", ".jsonl")


class Writer(Protocol):
    def write(self, columns: dict[str, list[Any]]) -> None:
        """Append rows. `columns` holds every input column and every added one."""

    def notes(self) -> list[str]:
        """What the user should know about the rows written so far."""


def check_destination(destination: str) -> None:
    """Check the destination early, so that a bad one fails before any prediction is made."""
    if destination != "-":
        check_writable(destination)
        _extension(destination)


@contextmanager
def open_writer(
    destination: str, table: Table, added: "dict[str, pa.DataType]"
) -> Iterator[Writer]:
    """Open a writer. The file appears only if the `with` block succeeds. "-" means stdout."""
    check_destination(destination)
    if taken := [name for name in added if name in table.columns]:
        raise InputError(f"{table.name} already has a column {taken[0]!r}. Rename or remove it.")
    names = [*table.columns, *added]
    if destination == "-":
        yield JsonLinesWriter(_to_stdout, names)
        return
    extension = _extension(destination)
    with ExitStack() as stack:
        stream = stack.enter_context(staged(destination))
        if destination.lower().endswith(".gz"):
            zipped = gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0)
            stream = cast(IO[bytes], stack.enter_context(zipped))
        if extension == ".parquet":
            from isotrain.data.writers.parquet import parquet_writer

            yield stack.enter_context(parquet_writer(stream, table, added))
        elif extension == ".xlsx":
            from isotrain.data.writers.xlsx import sheet_writer

            yield stack.enter_context(sheet_writer(stream, table, names))
        elif extension == ".jsonl":
            yield JsonLinesWriter(stream.write, names)
        else:
            yield DelimitedWriter(stream.write, names, "," if extension == ".csv" else "\t", added)


def unused_names(wanted: list[str], taken: list[str], emit: Listener) -> dict[str, str]:
    """Name the output columns. A name that the input already has gets a suffix such as _2."""
    names = {}
    for name in wanted:
        candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
        names[name] = next(candidate for candidate in candidates if candidate not in taken)
        if names[name] != name:
            emit(Notice(f"The data has a column {name!r}, so the new one is {names[name]!r}."))
    return names


def _extension(destination: str) -> str:
    name = destination.lower()
    extension = PurePosixPath(name.removesuffix(".gz")).suffix
    if extension not in _TEXT_EXTENSIONS and not name.endswith((".parquet", ".xlsx")):
        raise InputError(
            f"Can't tell which format to write from the name {destination}. End it in .csv, .tsv "
            "or .jsonl (optionally with .gz) or in .parquet or .xlsx, or give - for stdout."
        )
    return extension


def _to_stdout(data: bytes) -> None:
    # Write bytes, so that the output is UTF-8 in any locale. A notebook's stdout takes only text.
    sys.stdout.flush()
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(data)
    else:
        sys.stdout.write(data.decode())
    sys.stdout.flush()
