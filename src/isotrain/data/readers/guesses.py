"""Tell the format of each file from its content, where its name is vague or wrong."""

from collections.abc import Sequence

from isotrain.config.reading import Reading
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.formats import format_of, is_table_name
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.sniffing import Guess, Sample
from isotrain.errors import InputError

_SIGNATURES = {b"PAR1\x15": "parquet", b"PK\x03\x04": "xlsx"}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as plain .xlsx",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    b'{\n "kind": "isotrain-corpus"': "the manifest of a prepared corpus, which has no rows. To "
    "train or evaluate on a corpus, give its own folder. To train on several, give each as --mix",
    b"This corpus is not whole yet.": "the mark of an unfinished corpus. Let `isotrain prepare` "
    "finish it, and give its own folder",
}


def guess_formats(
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
    return guess_tables(files, name, reading, expected, notes) | guess_texts(
        [file for file in files if is_vague(file) and not signed_format(file)],
        name,
        reading,
        expected,
        purpose,
        notes,
    )


def guess_tables(
    files: Sequence[DataFile],
    name: str,
    reading: Reading,
    expected: Sequence[str],
    notes: list[str],
) -> dict[str, Guess]:
    """Like `guess_formats`, for the files with a table's extension. Each is judged by itself."""
    guesses: dict[str, Guess] = {}
    for file in (file for file in files if not is_vague(file)):
        if guess := _misnamed(file, reading, expected):
            guesses[file.name] = guess
    for guess in dict.fromkeys(guesses.values()):
        alike = [file for file in files if guesses.get(file.name) == guess]
        notes.append(_guess_note(alike, name, guess, format_of(typed_name(alike[0]))))
    return guesses


def guess_texts(
    vague: Sequence[DataFile],
    name: str,
    reading: Reading,
    expected: Sequence[str],
    purpose: Purpose,
    notes: list[str],
) -> dict[str, Guess]:
    """Like `guess_formats`, for the other files. One of plain text may decide for them all."""
    guesses: dict[str, Guess] = {}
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
    unnamed = [f for f in vague if not format_of(typed_name(f)) and f.name not in found]
    if unnamed := [*filter(_may_be_text, unnamed)]:
        notes.append(
            f"{_subject(unnamed, name)} read as plain text; if that is wrong, give --data-format."
        )
    return guesses


def is_vague(file: DataFile) -> bool:
    return not is_table_name(typed_name(file))


def _may_be_text(file: DataFile) -> bool:
    """A listing has not ruled out empty and binary files, since that takes opening them all."""
    return bool(file.signature) and not signed_format(file)


def _misnamed(file: DataFile, reading: Reading, expected: Sequence[str]) -> Guess | None:
    """Guess the format of a file with a table's extension. Return None if that can be right."""
    if signed_format(file):
        return None
    named, sample = format_of(typed_name(file)), Sample(file, reading)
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
        if not _may_be_text(file):
            continue
        named = format_of(typed_name(file))
        if named and not purpose.has_options:
            return {}
        prose = reading.text_unit or typed_name(file).lower().endswith((".md", ".rst"))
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


def typed_name(file: DataFile) -> str:
    """The path with the extension: that of rows.csv?token=..., or that of get?file=rows.csv."""
    bare = file.path.partition("?")[0]
    return bare if file.path.startswith(("http://", "https://")) and format_of(bare) else file.path


def signed_format(file: DataFile) -> str | None:
    """Return the binary format that the first bytes show. Refuse one that can't be read."""
    head = file.signature
    if not head:
        raise InputError(f"{file.name} is empty.")
    for signature, problem in _UNREADABLE.items():
        if head.startswith(signature):
            raise InputError(f"{file.name} is {problem}.")
    return next((name for start, name in _SIGNATURES.items() if head.startswith(start)), None)
