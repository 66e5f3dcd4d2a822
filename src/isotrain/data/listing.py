"""List a source's files in one place, and read each of them once in another."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from isotrain.config.reading import Reading
from isotrain.credentials import public, remember
from isotrain.data.locations import find_files
from isotrain.data.readers.base import DataFile, FileTable
from isotrain.data.readers.files import open_file
from isotrain.data.readers.guesses import guess_tables, guess_texts, is_vague
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.sniffing import Guess
from isotrain.data.readers.splits import notes_on_list
from isotrain.data.sources import are_images, choose_files, locations_of
from isotrain.data.spool import MisjudgedError, Spool
from isotrain.data.stamps import Stamp, stamp_if_there
from isotrain.errors import InputError

Result = TypeVar("Result")


@dataclass(frozen=True)
class SourceFile:
    """One file of a source. It can be sent to another process."""

    file: DataFile
    stamp: Stamp
    guess: Guess | None
    """What the source's text files hold, if it is not plain text. They are judged together."""

    @property
    def name(self) -> str:
        return self.file.name

    def read(
        self,
        consume: Callable[[FileTable], Result],
        reading: Reading,
        *,
        purpose: Purpose | None = None,
        expected: Sequence[str] = (),
    ) -> Result | None:
        """Give the file's table to `consume`, for one pass. Returns None if the file is empty.

        The columns and notes are final when the pass ends. If a late row shows that the encoding
        was misjudged, `consume` is called again, and must start afresh.
        """
        remember(self.name)
        spool = Spool(remembers=False)
        file, purpose = (
            replace(self.file, spool=spool),
            replace(purpose or Purpose(), one_pass=True),
        )

        def attempt() -> Result:
            notes: list[str] = []
            guess = self.guess
            if not reading.data_format:
                guess = guess_tables([file], file.name, reading, expected, notes).get(
                    file.name, guess
                )
            table = open_file(file, guess, reading, expected, purpose)
            table.notes = notes + table.notes
            with spool.last_pass():
                return consume(table)

        try:
            return attempt() if file.signature else None
        except MisjudgedError:
            return attempt()
        finally:
            spool.release()


@dataclass(frozen=True)
class Listing:
    name: str
    files: list[SourceFile]
    notes: list[str]


def list_source(
    source: object,
    reading: Reading,
    *,
    split: str | None = None,
    purpose: Purpose | None = None,
    expected: Sequence[str] = (),
) -> Listing | None:
    """The files that `open_table` would read, in its order, or None if they are not plain tables.

    It opens a file only where the names leave a doubt, as they do for the first text file.
    """
    purpose = purpose or Purpose()
    if (locations := locations_of(source, reading)) is None:
        return None
    name, files, labels, notes = choose_files(locations, reading, split, purpose)
    if labels or reading.data_format == "class-folders" or are_images(files, reading):
        return None
    if not isinstance(source, str | os.PathLike):
        notes = notes_on_list(locations, split) + notes
    heads = Spool(remembers=False)  # It fetches a head without reading far ahead.
    vague = [replace(file, spool=heads) for file in files if is_vague(file)]
    guesses = (
        {} if reading.data_format else guess_texts(vague, name, reading, expected, purpose, notes)
    )
    heads.release()
    return Listing(name, [SourceFile(f, f.stamp, guesses.get(f.name)) for f in files], notes)


def files_state(source: object, reading: Reading) -> str | None:
    """A hash that changes when a file of `source` is written to, added or removed.

    It covers the files that are skipped too, since the notes name them. Returns None if that can't
    be told without reading, or if the source can't be listed, which opening it then reports.
    """
    digest = hashlib.sha256()
    try:
        if (locations := locations_of(source, reading)) is None:
            return None
        for location in locations:
            found, kind = find_files(location)
            digest.update(ascii([public(location), kind]).encode())
            for path, file in found.items():
                stamp = stamp_if_there(file.filesystem, file.path, file.listed)
                if stamp is not None and stamp.version is None:
                    return None
                digest.update(ascii([path, public(file.path), stamp]).encode())
    except InputError:
        return None
    return digest.hexdigest()
