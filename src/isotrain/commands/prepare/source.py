"""Open the source on the driver: list its files for the workers, or else open it as a table."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from fsspec.utils import glob_translate

from isotrain.commands.prepare.reader import FileReader, files_key, with_roles
from isotrain.config.preparing import PrepareOptions
from isotrain.config.reading import Reading
from isotrain.corpus.finding import is_corpus
from isotrain.credentials import public
from isotrain.data.columns import find_column
from isotrain.data.listing import Listing, SourceFile, list_source
from isotrain.data.readers.objects import ListTable
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import MissingSplitError
from isotrain.data.selection import ignoring, select
from isotrain.data.split_column import find_split_column, kind_of
from isotrain.data.table import Table, by_row
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.storage import Folder
from isotrain.workloads.text.accounting import check_ignored, name_unused
from isotrain.workloads.text.tasks.guessing import LABEL_NAMES, describe

_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Source:
    name: str
    reader: FileReader
    notes: list[str]
    """What the user has been told already."""
    sample: Table
    """The first rows, or all of them, with columns named for their roles."""
    files: list[SourceFile] = field(default_factory=list)
    """What the workers read. If there are none, the driver reads `sample` and sends its rows."""
    list_again: Callable[[], Listing | None] = lambda: None

    @property
    def stamps(self) -> str | None:
        return files_key(self.files) if self.files else None

    def has_changed(self) -> bool:
        again = self.list_again()
        return [(f.name, f.stamp) for f in (again.files if again else [])] != [
            (f.name, f.stamp) for f in self.files
        ]


def open_source(options: PrepareOptions, output: Folder, emit: Listener) -> Source:
    emit(Activity("Reading the data"))
    _refuse_misplaced(options.train_data, output)
    reading = options.only(Reading)
    named = {"text": options.text_column} if options.text_column is not None else {}
    expected, split = [*named.values()], options.train_split
    taken = [*expected, *LABEL_NAMES]
    choose = partial(select, expected=expected, taken=lambda _: taken)
    list_files = partial(list_source, options.train_data, reading, split=split, expected=expected)
    try:
        listing = list_files()
    except MissingSplitError:  # A column may have that split.
        listing = None
    head = listing and _first_rows(listing, reading, named)
    if head and (columns := _split_columns(head, [*taken, *(reading.ignore_columns or ())])):
        emit(Notice(f"{head.name}: {columns[0]!r} may mark splits, so this process reads the rows "
                    "and sends them to the workers. If every row is wanted, it is faster to give "
                    f"{ignoring(reading, columns)}."))  # fmt: skip
        head = None
    if listing and head:
        data, notes = choose(head, reading, None, Purpose()), listing.notes + head.notes
        # A column to ignore may be only in later files.
        present = [name for name in reading.ignore_columns or () if find_column(head, name)]
        check_ignored(reading.model_copy(update={"ignore_columns": present}), named, head)
    else:
        data = choose(options.train_data, reading, split, Purpose())
        notes = data.notes
        check_ignored(reading, named, data.whole)
    for note in dict.fromkeys(notes):
        emit(Notice(note))
    sample = with_roles(data, named, reading)
    emit(Notice(f"Preparing for causal-lm, with {describe(sample.sources)}."))
    name_unused(data, sample.sources, emit)
    reader = FileReader(reading, named, sample.sources, data.whole.columns)
    if listing and head:
        return Source(public(listing.name), reader, notes, sample, listing.files, list_files)
    return Source(public(sample.name), reader, notes, sample)


def _first_rows(listing: Listing, reading: Reading, named: dict[str, str]) -> Table:
    def head(table: Table) -> Table | None:
        if (rows := next(table.batches(_SAMPLE_ROWS), None)) is None:
            return None
        found = ListTable(list(by_row(rows.columns)))
        found.name, found.notes = table.name, list(table.notes)
        return found

    for file in listing.files:
        if found := file.read(head, reading, expected=[*named.values()]):
            return found
    raise InputError(f"{listing.name} has no rows. Give a source with some text.")


def _split_columns(head: Table, taken: list[str]) -> list[str]:
    """Also suspect a column that says "train" so far, since later files may say "test"."""
    if column := find_split_column(head, taken):
        return column.columns
    skipped = {find_column(head, name) for name in taken}
    return [
        name
        for name, values in next(head.batches(_SAMPLE_ROWS)).columns.items()
        if name not in skipped
        and all(isinstance(v, str) and v and kind_of(v[:40].strip().casefold()) for v in values)
    ]


def _refuse_misplaced(source: object, output: Folder) -> None:
    if is_corpus(source):
        raise InputError(
            "--train-data holds token files already. Give it to `isotrain train` as it is."
        )
    if not isinstance(source, str | os.PathLike) or not (name := os.fspath(source)):
        return
    place = name.rstrip("/") if "://" in name else Folder.at(name).url
    shard = f"{output.url}/0.bin"
    # The source is a folder above the output, or a pattern that its shards would match.
    with suppress(ValueError):  # The reader reports a pattern that is not valid.
        if shard.startswith(f"{place}/") or re.match(glob_translate(place), shard):
            raise InputError(
                f"--output {output} is inside --train-data, so its files would be taken for "
                "data. Name a folder elsewhere."
            )
