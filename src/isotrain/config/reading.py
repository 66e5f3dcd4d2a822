"""Options for reading a data file. Most are detected when they are left out."""

from typing import Literal

from pydantic import field_validator

from isotrain.config.options import Options, option
from isotrain.config.recipe import Names

_DELIMITER_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "space": " ",
}


class Reading(Options):
    """Reading data"""

    data_format: (
        Literal[
            "csv",
            "tsv",
            "xlsx",
            "json",
            "jsonl",
            "parquet",
            "text",
            "conll",
            "fasttext",
            "class-folders",
        ]
        | None
    ) = option(None, "Format of the data files. Default: from the content and the extension.")
    encoding: str | None = option(None, "Text encoding, such as cp1252. Default: detected.")
    delimiter: str | None = option(
        None, "Character between the cells of a CSV file, or 'tab'. Default: detected."
    )
    quoting: Literal["standard", "none", "single", "backslash"] | None = option(
        None, "How the cells of a CSV file are quoted. Default: detected."
    )
    header_row: int | None = option(
        None, "Line or sheet row that names the columns; 0 for none. Default: detected.", ge=0
    )
    sheet: str | None = option(
        None, "Name or number of the workbook sheet. Default: the one that holds a table."
    )
    decimal: Literal["point", "comma"] | None = option(
        None, "Decimal mark of numbers written as text. Default: detected."
    )
    text_unit: Literal["line", "paragraph", "file"] | None = option(
        None, "What makes one row of a plain text file. Default: line; in class folders, file."
    )
    dataset_config: str | None = option(None, "Config of a hub dataset or dataset folder.")
    ignore_columns: Names | None = option(
        None, "Columns to treat as if they weren't there, separated by commas."
    )

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("give an encoding such as utf-8, cp1252 or shift_jis") from None
        return value

    @field_validator("delimiter")
    @classmethod
    def _parse_delimiter(cls, value: str | None) -> str | None:
        if value is None:
            return None
        value = _DELIMITER_NAMES.get(value.lower(), value)
        if len(value) != 1 or value in '"\r\n':
            raise ValueError("give one character, such as ';', or 'tab'")
        return value

    @field_validator("decimal", mode="before")
    @classmethod
    def _parse_decimal(cls, value: object) -> object:
        return {".": "point", ",": "comma"}.get(str(value), value)

    @field_validator("sheet", mode="before")
    @classmethod
    def _parse_sheet(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value
