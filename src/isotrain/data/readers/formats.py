"""The formats and their extensions. A new one needs a module, and a line here and in `Reading`."""

from importlib import import_module
from posixpath import splitext

from isotrain.data.readers import compression
from isotrain.data.readers.base import FileTable

FORMATS = {
    "csv": ("delimited.CsvTable", [".csv"]),
    "tsv": ("delimited.TsvTable", [".tsv", ".tab"]),
    "xlsx": ("xlsx.SheetTable", [".xlsx", ".xlsm"]),
    "json": ("json_rows.JsonTable", [".json"]),
    "jsonl": ("json_rows.JsonLinesTable", [".jsonl", ".ndjson", ".jsonlines"]),
    "parquet": ("parquet.ParquetTable", [".parquet", ".pq"]),
    "text": ("text.TextTable", [".txt", ".text", ".raw", ".md", ".rst", ".tokens"]),
    "conll": ("conll.ConllTable", [".conll", ".conllu", ".iob", ".iob2", ".bio"]),
    "fasttext": ("fasttext.FastTextTable", []),
}
_FORMAT_OF = {suffix: name for name, (_, suffixes) in FORMATS.items() for suffix in suffixes}
# HEIC cannot be decoded. It is listed so that a phone's photographs are reported, not overlooked.
_IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".heic", ".heif"),
)


def is_image_name(path: str) -> bool:
    return path.lower().endswith(_IMAGE_EXTENSIONS)


def format_of(path: str) -> str | None:
    """Return the format that a file's extension stands for."""
    return _FORMAT_OF.get(splitext(compression.EXTENSION.sub("", path.lower()))[1])


def is_table_name(path: str) -> bool:
    return format_of(path) not in (None, "text")


def reader_of(name: str) -> type[FileTable]:
    module, _, class_name = FORMATS[name][0].partition(".")
    reader: type[FileTable] = getattr(import_module(f"{__package__}.{module}"), class_name)
    return reader
