"""Choose the reader for a file. A new format needs a module, and a line here and in `Reading`."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import PurePosixPath

from isotrain.config.reading import Reading
from isotrain.data.readers import compression
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.errors import InputError

_FORMATS = {
    "csv": ("delimited.CsvTable", [".csv"]),
    "tsv": ("delimited.TsvTable", [".tsv", ".tab"]),
    "xlsx": ("xlsx.SheetTable", [".xlsx", ".xlsm"]),
    "json": ("json_rows.JsonTable", [".json"]),
    "jsonl": ("json_rows.JsonLinesTable", [".jsonl", ".ndjson", ".jsonlines"]),
    "parquet": ("parquet.ParquetTable", [".parquet", ".pq"]),
    "text": ("text.TextTable", [".txt", ".text", ".raw", ".md", ".rst", ".tokens"]),
    "conll": ("conll.ConllTable", [".conll", ".iob", ".iob2", ".bio"]),
}
_SIGNATURES = {b"PAR1\x15": "parquet", b"PK\x03\x04": "xlsx"}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as plain .xlsx",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def format_of(path: str) -> str | None:
    suffix = PurePosixPath(compression.EXTENSION.sub("", path.lower())).suffix
    return next((name for name, (_, known) in _FORMATS.items() if suffix in known), None)


def open_file(file: DataFile, reading: Reading, expected: Sequence[str]) -> FileTable:
    head = file.head(64)
    if not head:
        raise InputError(f"{file.name} is empty.")
    for signature, problem in _UNREADABLE.items():
        if head.startswith(signature):
            raise InputError(f"{file.name} is {problem}.")
    signed = next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)
    chosen = signed or reading.data_format or format_of(file.path)
    if chosen is None:
        raise InputError(
            f"Can't tell the format of {file.name} from its name. "
            f"Give --data-format: one of {', '.join(_FORMATS)}."
        )
    if chosen != "text" and head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{file.name} is a web page. Download the raw file instead.")
    module, _, class_name = _FORMATS[chosen][0].partition(".")
    reader: type[FileTable] = getattr(import_module(f"{__package__}.{module}"), class_name)
    return reader(file, reading, expected)
