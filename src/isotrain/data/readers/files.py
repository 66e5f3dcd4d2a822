"""Open files as one table, each with the reader that its content and its name call for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from isotrain.config.reading import Reading
from isotrain.data.columns import list_names
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.class_folders import ClassFileTable
from isotrain.data.readers.combined import CombinedTable
from isotrain.data.readers.formats import FORMATS, format_of, reader_of
from isotrain.data.readers.guesses import guess_formats, signed_format, typed_name
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.sniffing import Guess, Sample
from isotrain.data.readers.text import TextTable, describe_unit
from isotrain.data.table import Table
from isotrain.errors import InputError, counted

HOW_TO_LABEL = (
    "Save texts and their labels as the columns of one table with a header, or sort .txt files "
    "into one folder for each class and, if each line is a row, give --text-unit line."
)


def open_files(
    files: Sequence[DataFile],
    labels: Mapping[str, str],
    name: str,
    reading: Reading,
    expected: Sequence[str],
    purpose: Purpose,
) -> Table:
    """`labels` has the class of each file, by name, if the files are from folders of classes."""
    notes = []
    if len(files) > 1:
        # Parallel writers leave empty parts behind.
        empty = [file.name for file in files if not file.signature]
        if empty and len(empty) < len(files):
            notes.append(f"{name}: skipped empty files: {list_names(empty)}.")
            files = [file for file in files if file.signature]
    if labels and all(file.name in labels for file in files):
        parts = _open_classes(files, labels, name, reading, notes)
    elif reading.data_format == "class-folders":
        raise InputError(
            f"{name} is not a folder of classes. Remove --data-format, or give the folder that "
            "holds one folder for each class."
        )
    else:
        guesses = guess_formats(files, name, reading, expected, purpose, notes)
        parts = [
            open_file(file, guesses.get(file.name), reading, expected, purpose) for file in files
        ]
        texts = [part for part in parts if isinstance(part, TextTable)]
        unlabelled = len(texts) == len(parts) and purpose.needs_labels()
        if unlabelled and (reading.delimiter or not purpose.text_will_do()):
            raise _no_labels(name, reading, len(files))
        if purpose.has_options and not reading.text_unit and purpose.split_option != "--eval-split":
            notes += describe_unit(texts, name, purpose)
    table = parts[0] if len(parts) == 1 else CombinedTable(name, parts)
    table.notes = notes + table.notes
    return table


def _open_classes(
    files: Sequence[DataFile],
    labels: Mapping[str, str],
    name: str,
    reading: Reading,
    notes: list[str],
) -> list[FileTable]:
    sizes = Counter(labels[file.name] for file in files)
    unit = reading.text_unit or "file"
    by_unit = reading.model_copy(update={"text_unit": unit})
    parts: list[FileTable] = []
    for file in files:
        signed_format(file)
        parts.append(ClassFileTable(file, by_unit, labels[file.name]))
    other = " For one row for each line, give --text-unit line." * (reading.text_unit is None)
    notes.append(
        f"{name}: read {counted(len(files), 'file')} with one row for each {unit}, and the name "
        f"of its folder as the label: {list_names(sorted(sizes))}.{other}"
    )
    return parts


def open_file(
    file: DataFile, guess: Guess | None, reading: Reading, expected: Sequence[str], purpose: Purpose
) -> FileTable:
    named = format_of(typed_name(file))
    chosen = signed_format(file) or reading.data_format or (guess.format if guess else named)
    if chosen != "text" and file.signature.lstrip().lower().startswith(
        (b"<!doctype html", b"<html")
    ):
        raise InputError(f"{file.name} is a web page. Download the raw file instead.")
    if chosen is None and Sample(file, reading).is_binary():
        raise InputError(
            f"{file.name} is not text, Parquet or a workbook. Convert it to one of the formats "
            f"that --data-format lists: {', '.join(FORMATS)}."
        )
    if guess is None:
        if purpose.one_pass and file.spool and not file.spool.misjudged:
            file = replace(file, one_pass=True)
        return reader_of(chosen or "text")(file, reading, expected)
    if guess.delimiter:
        reading = reading.model_copy(update={"delimiter": guess.delimiter})
    try:
        return reader_of(guess.format)(file, reading, expected)
    except InputError as error:
        other = named or "text"
        helps = other != "text" or not purpose.needs_labels()
        advice = f"; if that is wrong, give --data-format {other}" * helps
        raise InputError(
            f"{error} The file was read as {guess.description}, because of its content{advice}."
        ) from None


def _no_labels(name: str, reading: Reading, files: int) -> InputError:
    if reading.data_format:
        advice = " Remove --data-format text if the file is a table already."
    elif reading.delimiter:
        advice = f" {reading.delimiter!r} does not split its lines into the same number of cells."
    else:
        advice = (
            " If it is a table already, with one character other than a space between its cells, "
            "name that character with --delimiter."
        )
    return InputError(
        f"{name} {'is' if files == 1 else 'holds'} plain text, which gives only the column "
        f"'text', and this run needs labels or answers too. {HOW_TO_LABEL}{advice}"
    )
