"""Choose which of a folder's files to read, and name every file that is left out."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from isotrain.config.reading import Reading
from isotrain.data.columns import list_names, name_key
from isotrain.data.readers import compression
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.class_folders import find_classes
from isotrain.data.readers.files import HOW_TO_LABEL, open_files
from isotrain.data.readers.formats import format_of, is_table_name
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.sniffing import Sample
from isotrain.data.readers.split_names import (
    find_marks,
    is_companion,
    marked_by_chance,
    split_of_word,
)
from isotrain.data.readers.splits import files_of_split
from isotrain.errors import InputError, counted

_DOCUMENTATION = re.compile(
    r"(readme|licen[sc]e|changelog|notice)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE
)
_SUBMISSION = re.compile(r"(sample|example|gender)[-_ ]?submission.*", re.IGNORECASE)
_VAGUE_EXTENSION = re.compile(r"data?|eml|\d*|[0-9a-f]{8,}")
_MOST_SNIFFED = 25
_MOST_NOTES = 10
_WEIGHED_BYTES = 1 << 20


def in_natural_order(paths: Iterable[str]) -> list[str]:
    """Sort with part-2 before part-10, in the same order on every operating system."""

    def key(path: str) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", path.casefold())
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path

    return sorted(paths, key=key)


def is_hidden(relative: str) -> bool:
    """True for a tool's own file or folder, such as .DS_Store, _SUCCESS or Excel's ~$ lock."""
    own = (".", "~$", "__", "_SUCCESS", "_metadata", "_common_metadata", "_temporary", "_delta_log")
    return any(part.startswith(own) for part in PurePosixPath(relative).parts)


def name_files(paths: Iterable[str], others: Iterable[str]) -> str:
    """List `paths`. A folder stands for its files if it has many, and none of `others`."""
    mixed = {folder for path in others for folder in _folders_of(path)}
    groups: dict[str, list[str]] = {}
    for path in in_natural_order(paths):
        top = next((folder for folder in _folders_of(path) if folder not in mixed), path)
        groups.setdefault(top, []).append(path)
    return list_names(
        [name for top, inside in groups.items() for name in (inside if len(inside) < 4 else [top])]
    )


def note_on_split(
    name: str, split: str | None, read: Collection[str], others: Collection[str], purpose: Purpose
) -> str:
    advice = f"; to read every split, give {purpose.split_option} all"
    advises = purpose.has_options and purpose.split_option != "--eval-split"
    return (
        f"{name}: read the {split} split ({name_files(read, others)}), and not "
        f"{name_files(others, read)}{advice * advises}."
    )


class FileChoice:
    """The files to read, among those in a folder or those that a pattern matches."""

    def __init__(
        self,
        found: Mapping[str, DataFile],
        name: str,
        reading: Reading,
        split: str | None,
        purpose: Purpose,
        *,
        pattern: bool,
    ) -> None:
        """`found` has each file under its path below the folder."""
        self._found, self._name, self._reading, self._purpose = found, name, reading, purpose
        self._pattern = pattern
        listed = [p for p in in_natural_order(found) if pattern or not _is(_DOCUMENTATION, p)]
        candidates = self._candidates(_without_archives(listed))
        if not candidates:
            advice = " If it has some with unusual names, give --data-format." * bool(listed)
            if listed and purpose.needs_labels():
                advice = f" If it has tables with unusual names, give --data-format. {HOW_TO_LABEL}"
            raise InputError(f"{name} holds no data files.{advice}")

        classes = self._classes(candidates)
        candidates = list(classes) or self._without_notes(candidates)
        alone = len(candidates) == len(_without_archives(listed))
        paths, split, self.notes = files_of_split(
            candidates, split, name, purpose, classes=classes, pattern=pattern, alone=alone
        )
        self.files = [found[path] for path in paths]
        self.labels = {found[path].name: classes[path] for path in paths if path in classes}
        """The class of each file, by its name in messages, if the folders are classes."""

        if skipped := set(found) - set(candidates):
            names = name_files(skipped, candidates)
            self.notes.append(f"{name}: skipped {counted(len(skipped), 'file')}: {names}.")
        if others := set(candidates) - set(paths):
            self.notes.append(note_on_split(name, split, paths, others, purpose))
        self._note_doubts(paths)

    def _candidates(self, paths: list[str]) -> list[str]:
        """Keep the files whose names suggest data."""
        if self._pattern:
            return _without_companions(paths)
        given = self._reading.data_format
        if given == "class-folders":
            named = [path for path in paths if format_of(path) == "text" or _is_vague(path)]
        elif given:
            named = [path for path in paths if format_of(path) == given]
        else:
            return _without_companions(_with_vague(paths, self._purpose))
        return _without_companions(named or paths)

    def _classes(self, paths: list[str]) -> dict[str, str]:
        """Return the class of each file, if the files are to be read as a folder for each class."""
        texts = [path for path in paths if not is_table_name(path)]
        if self._reading.data_format == "class-folders":
            if classes := find_classes(texts):
                return classes
            raise InputError(
                f"{self._name} has no folders of text files, so it can't be read as classes. "
                "Remove --data-format, or give the folder that holds one folder for each class."
            )
        tables = [path for path in paths if is_table_name(path)]
        if self._reading.data_format or len(texts) <= 4 * len(tables) or has_train(tables):
            return {}
        classes = find_classes(texts)
        known = not set(classes.values()).isdisjoint(self._purpose.classes)
        if not classes or not (known or self._purpose.needs_labels()):
            return {}
        some = list(classes)[:: -(-len(classes) // _MOST_SNIFFED)]
        structured = sum(self._is_structured(path, needs_labels=False) for path in some)
        return classes if structured * 2 <= len(some) else {}

    def _without_notes(self, paths: list[str]) -> list[str]:
        """Leave out the plain text files beside tables, unless the text is the data."""
        tables = [path for path in paths if is_table_name(path)]
        if self._reading.data_format or len(paths) == 1 or len(tables) == len(paths):
            return paths
        texts = [path for path in paths if not is_table_name(path)]
        marks = _clear_marks(paths)
        if self._purpose.needs_labels():
            plain = [path for path in texts if not self._is_structured(path, needs_labels=True)]
            kept = in_natural_order(set(paths) - set(plain))
            if kept and not has_train(kept):
                divided = has_train(plain) and len(marks.intersection(plain)) > 1
                if divided or (not tables and self._outweigh(plain, kept)):
                    raise self._which_is_data(plain, kept)
            return kept or paths
        texts_split = has_train(texts) and not marked_by_chance(find_marks(paths), paths)
        if texts_split and not has_train(tables):
            return [path for path in paths if path in marks or not is_table_name(path)]
        outnumber = not self._pattern and len(tables) * 2 >= len(paths)
        if outnumber or marks.intersection(tables):
            return tables
        if not tables or len(texts) > _MOST_NOTES or self._holds_only_text(tables[0]):
            return paths
        if self._outweigh(texts, tables):
            raise self._which_is_data(texts, tables)
        return tables

    def _outweigh(self, texts: list[str], tables: list[str]) -> bool:
        """Whether the texts are too long to be notes on the tables, which may be their index."""
        text_bytes, table_bytes = (
            sum(len(self._found[path].head(_WEIGHED_BYTES)) for path in paths)
            for paths in (texts, tables)
        )
        return table_bytes < _WEIGHED_BYTES and text_bytes > 2 * table_bytes

    def _which_is_data(self, texts: list[str], tables: list[str]) -> InputError:
        if self._purpose.needs_labels():
            advice = f"Plain text has no labels. {HOW_TO_LABEL}"
        elif self._pattern or not self._purpose.has_options:
            advice = "If the text is, give a pattern that matches only its files."
        else:
            advice = "If the text is, give --data-format text."
        return InputError(
            f"{self._name}: can't tell whether the data is the text in {list_names(texts)} or the "
            f"table in {list_names(tables)}. If a table is the data, give its path. {advice}"
        )

    def _holds_only_text(self, path: str) -> bool:
        """Whether plain text can join this table: it has a text column, and no labels."""
        in_full = replace(self._purpose, one_pass=False)
        table = open_files([self._found[path]], {}, path, self._reading, (), in_full)
        keys = set(map(name_key, table.columns))
        return "text" in keys and keys.isdisjoint(("label", "labels", "category", "class"))

    def _is_structured(self, path: str, *, needs_labels: bool) -> bool:
        sample = Sample(self._found[path], self._reading)
        return sample.guess((), lambda: needs_labels) is not None

    def _note_doubts(self, paths: list[str]) -> None:
        tables = [path for path in paths if is_table_name(path)]
        stems = Counter(map(_stem, tables))
        if copies := [path for path in tables if stems[_stem(path)] > 1]:
            advice = f"; if they hold the same rows, give --data-format {format_of(copies[0])}"
            self.notes.append(
                f"{self._name}: read all of {list_names(copies)}{advice * (not self._pattern)}."
            )


def _with_vague(paths: list[str], purpose: Purpose) -> list[str]:
    """Keep the known extensions, and names like eng.train or 49960 if they seem to be the data."""
    known = [path for path in paths if format_of(path)]
    vague = [path for path in paths if not format_of(path) and _is_vague(path)]
    if vague and (
        not known
        or (has_train(vague) and not has_train(known))
        or (not any(map(is_table_name, known)) and purpose.needs_labels())
        or (len(vague) > 4 * len(known) and not purpose.running_text())
    ):
        return in_natural_order(known + vague)
    return known


def _without_companions(paths: list[str]) -> list[str]:
    """Leave out a sample submission and, beside files of a split, notes and lists of labels."""
    rest = [path for path in paths if not _is(_SUBMISSION, path)] or paths
    data = [path for path in rest if not is_companion(path)]
    if len(data) == len(rest) or not data:
        return rest
    if any(mark.clear for mark in find_marks(data).values()) and _clear_marks(rest):
        return data
    # labels.csv may be one more table among tables, and notes.txt one more text in a corpus.
    tables = any(map(is_table_name, data))
    return [p for p in rest if not (is_companion(p) and is_table_name(p) != tables)]


def _without_archives(paths: list[str]) -> list[str]:
    """`gunzip -k` and `unzstd` leave the archive beside the unpacked file. Read the rows once."""
    first: dict[str, str] = {}
    for path in paths:
        first.setdefault(compression.EXTENSION.sub("", path), path)
    return list(first.values())


def _clear_marks(paths: list[str]) -> set[str]:
    """Return the paths whose names plainly mark a split."""
    marks = find_marks(paths)
    return set() if marked_by_chance(marks, paths) else {p for p in marks if marks[p].clear}


def has_train(paths: Collection[str]) -> bool:
    return any(
        mark.split == "train" and (mark.clear or (mark.at_edge and not format_of(path)))
        for path, mark in find_marks(paths).items()
    )


def _is_vague(path: str) -> bool:
    extension = PurePosixPath(compression.EXTENSION.sub("", path)).suffix[1:].lower()
    return bool(_VAGUE_EXTENSION.fullmatch(extension) or split_of_word(extension))


def _is(kind: re.Pattern[str], path: str) -> bool:
    return bool(kind.fullmatch(path.rpartition("/")[2]))


def _stem(path: str) -> str:
    return compression.EXTENSION.sub("", path).rpartition(".")[0]


def _folders_of(path: str) -> list[str]:
    """Return "a/" and "a/b/" for "a/b/c.txt"."""
    return [path[: slash.end()] for slash in re.finditer("/", path)]
