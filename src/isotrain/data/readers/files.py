"""Open files as one table, each with the reader that its content and its name call for."""

from collections import Counter
from collections.abc import Mapping, Sequence

from isotrain.config.reading import Reading
from isotrain.data.columns import list_names
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.class_folders import ClassFileTable
from isotrain.data.readers.combined import CombinedTable
from isotrain.data.readers.formats import FORMATS, format_of, is_table_name, reader_of
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.sniffing import Guess, Sample
from isotrain.data.readers.text import TextTable, describe_unit
from isotrain.data.table import Table
from isotrain.errors import InputError, counted

HOW_TO_LABEL = (
    "Save texts and their labels as the columns of one table with a header, or sort .txt files "
    "into one folder for each class and, if each line is a row, give --text-unit line."
)
_SIGNATURES = {b"PAR1\x15": "parquet", b"PK\x03\x04": "xlsx"}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as plain .xlsx",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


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
        guesses = _guess_formats(files, name, reading, expected, purpose, notes)
        parts = [
            _open_file(file, guesses.get(file.name), reading, expected, purpose) for file in files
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
        _signed_format(file)
        parts.append(ClassFileTable(file, by_unit, labels[file.name]))
    other = " For one row for each line, give --text-unit line." * (reading.text_unit is None)
    notes.append(
        f"{name}: read {counted(len(files), 'file')} with one row for each {unit}, and the name "
        f"of its folder as the label: {list_names(sorted(sizes))}.{other}"
    )
    return parts


def _guess_formats(
    files: Sequence[DataFile],
    name: str,
    reading: Reading,
    expected: Sequence[str],
    purpose: Purpose,
    notes: list[str],
) -> dict[str, Guess]:
    """Return a guess for each file whose content is not what its extension says."""
    if reading.data_format:
        return {}
    guesses: dict[str, Guess] = {}
    for file in (file for file in files if is_table_name(_typed_name(file))):
        if guess := _misnamed(file, reading, expected):
            guesses[file.name] = guess
    for guess in dict.fromkeys(guesses.values()):
        alike = [file for file in files if guesses.get(file.name) == guess]
        notes.append(_guess_note(alike, name, guess, format_of(_typed_name(alike[0]))))

    vague = [
        file for file in files if not is_table_name(_typed_name(file)) and not _signed_format(file)
    ]
    found = _structured(vague, reading, expected, purpose)
    for guess in dict.fromkeys(found.values()):
        alike = [file for file in vague if found.get(file.name) == guess]
        if all(other.certain for other in found.values()) or not purpose.running_text():
            guesses |= dict.fromkeys((file.name for file in alike), guess)
            notes.append(
                _guess_note(alike, name, guess, None if purpose.needs_labels() else "text")
            )
        else:
            notes.append(
                f"{_subject(alike, name)} read as plain text, though it looks like "
                f"{guess.description}; to read it as that, give --data-format {guess.format}."
            )
    if unnamed := [f for f in vague if not format_of(_typed_name(f)) and f.name not in found]:
        notes.append(
            f"{_subject(unnamed, name)} read as plain text; if that is wrong, give --data-format."
        )
    return guesses


def _misnamed(file: DataFile, reading: Reading, expected: Sequence[str]) -> Guess | None:
    """Guess the format of a file with a table's extension. Return None if that can be right."""
    if _signed_format(file):
        return None
    named, sample = format_of(_typed_name(file)), Sample(file, reading)
    if named in ("csv", "tsv"):
        guess = None if sample.is_binary() else sample.self_describing()
        return None if guess and guess.format == "fasttext" and sample.has_cells() else guess
    if named in ("json", "jsonl") and sample.starts_like_json():
        return None
    guess = sample.guess(expected, lambda: False)
    if guess and named == "conll" and (guess.format == "conll" or not guess.certain):
        return None
    return None if guess and named == "conll" and guess.delimiter == "\t" else guess


def _structured(
    files: Sequence[DataFile], reading: Reading, expected: Sequence[str], purpose: Purpose
) -> dict[str, Guess]:
    """Guess the formats of files whose extension says "text", or nothing."""
    guesses = {}
    for file in files:
        named = format_of(_typed_name(file))
        if named and not purpose.has_options:
            return {}
        prose = reading.text_unit or _typed_name(file).lower().endswith((".md", ".rst"))
        if prose and not purpose.needs_labels():
            return {}
        guess = Sample(file, reading).guess(expected, purpose.needs_labels)
        if guess and (guess.certain or guess.format != "conll" or purpose.may_tag):
            guesses[file.name] = guess
        elif not purpose.needs_labels():
            return {}  # In a corpus, the odd file that looks like a table is text too.
    return guesses


def _guess_note(files: Sequence[DataFile], name: str, guess: Guess, other: str | None) -> str:
    return (
        f"{_subject(files, name)} read as {guess.description}, because of its content; if that "
        f"is wrong, give --data-format{f' {other}' if other else ''}."
    )


def _subject(files: Sequence[DataFile], name: str) -> str:
    return f"{files[0].name}:" if len(files) == 1 else f"{name}: each of {len(files):,} files is"


def _typed_name(file: DataFile) -> str:
    """The path with the extension: that of rows.csv?token=..., or that of get?file=rows.csv."""
    bare = file.path.partition("?")[0]
    return bare if file.path.startswith(("http://", "https://")) and format_of(bare) else file.path


def _signed_format(file: DataFile) -> str | None:
    """Return the binary format that the first bytes show. Refuse one that can't be read."""
    head = file.signature
    if not head:
        raise InputError(f"{file.name} is empty.")
    for signature, problem in _UNREADABLE.items():
        if head.startswith(signature):
            raise InputError(f"{file.name} is {problem}.")
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)


def _open_file(
    file: DataFile, guess: Guess | None, reading: Reading, expected: Sequence[str], purpose: Purpose
) -> FileTable:
    named = format_of(_typed_name(file))
    chosen = _signed_format(file) or reading.data_format or (guess.format if guess else named)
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
