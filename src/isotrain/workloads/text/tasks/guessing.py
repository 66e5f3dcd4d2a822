"""Choose a task's columns: from the options, the trained model, usual names, or the content."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, Literal

from isotrain.data.columns import find_column, list_names, require_column
from isotrain.data.table import Rows, Table, by_row
from isotrain.data.values import is_blank, looks_like_number
from isotrain.data.views import Recolumned
from isotrain.errors import InputError

Kind = Literal["text", "category", "identifier", "list", "messages", "other"]

TEXT_NAMES = ("text", "sentence", "content", "review", "body", "document", "message", "tweet")
LABEL_NAMES = (
    *("label", "labels", "target", "category", "class", "intent", "sentiment", "topic"),
    *("score", "rating", "stars", "similarity"),
)


class ColumnGuesser:
    def __init__(
        self, table: Table, named: dict[str, str], remembered: dict[str, str] | None = None
    ) -> None:
        """Both dicts map roles to columns: `named` from the user, `remembered` from training."""
        self.table = table
        self.remembered = remembered or {}
        first = next(table.batches(table.sample_rows), None)
        if first is None:
            raise InputError(f"{table.name} has no rows. Give a file with at least one.")
        self.samples = {
            name: [value for value in values if not is_blank(value)]
            for name, values in first.columns.items()
        }
        self.kinds = {name: _kind(name, values) for name, values in self.samples.items()}
        self.named = {role: self._named_column(role, name) for role, name in named.items()}

    def _named_column(self, role: str, name: str) -> str:
        parts = split_names(name) if role == "label" and not find_column(self.table, name) else []
        if len(parts) < 2:
            return require_column(self.table, name, _flag(role))
        return self.join([require_column(self.table, part, _flag(role)) for part in parts])

    def join(self, names: list[str]) -> str:
        """Add a column whose cells are dicts of the cells in `names`, and return its name."""
        self.table = joined = _Joined(self.table, names)
        self.samples[joined.column] = next(joined.batches(1)).columns[joined.column]
        self.kinds |= dict.fromkeys([*names, joined.column], "other")
        return joined.column

    def copy(self) -> "ColumnGuesser":
        """A guesser to try a choice on, since `join` changes it."""
        other = copy(self)
        other.samples, other.kinds = dict(self.samples), dict(self.kinds)
        return other

    def first_values(self, column: str) -> list[Any]:
        """Like `samples`, but it reads on if the column is blank in the first rows."""
        parts = self.table.batches_of([column], self.table.sample_rows)
        batches = (rows.columns[column] for rows in parts)
        filled = ([value for value in values if not is_blank(value)] for values in batches)
        return self.samples[column] or next(filter(None, filled), [])

    def by_name(self, role: str, usual: Sequence[str], taken: Iterable[str] = ()) -> str | None:
        if role in self.named:
            return self.named[role]
        unavailable = {*taken, *self.named.values()}
        names = [self.remembered[role]] if role in self.remembered else []
        found = (find_column(self.table, name) for name in [*names, *usual])
        return next((name for name in found if name and name not in unavailable), None)

    def of_kind(self, kind: Kind, taken: Iterable[str] = ()) -> list[str]:
        unavailable = {*taken, *self.named.values()}
        return [name for name, its in self.kinds.items() if its == kind and name not in unavailable]

    def find(
        self, role: str, usual: Sequence[str], kind: Kind, taken: Sequence[str] = ()
    ) -> str | None:
        """Return the column for `role`, or None if there is no clear choice."""
        fitting = self.of_kind(kind, taken)
        return self.by_name(role, usual, taken) or (fitting[0] if len(fitting) == 1 else None)

    def require(
        self,
        role: str,
        usual: Sequence[str],
        kind: Kind,
        taken: Sequence[str] = (),
        advice: str = "",
    ) -> str:
        if found := self.find(role, usual, kind, taken):
            return found
        if len(self.table.columns) == 1 and not taken and not self.named and role != "label":
            return self.table.columns[0]
        fitting = self.of_kind(kind, taken)
        doubt = f"It could be {' or '.join(map(repr, fitting[:30]))}. " if fitting else ""
        raise InputError(
            f"Can't tell which column of {self.table.name} is the {role.replace('_', ' ')}. "
            f"{doubt}Its columns are {list_names(self.table.columns)}. "
            f"Name it with {_flag(role)}.{advice}"
        )

    def refuse_unused(self, task: str, columns: dict[str, str]) -> None:
        for role, name in self.named.items():
            if name not in columns.values():
                raise InputError(
                    f"{_flag(role)} has no use here: the task is {task}, and it reads "
                    f"{describe(columns)}. Drop the option, or set --task."
                )


class _Joined(Recolumned):
    """A table with one more column, which is named as --label-column would name its parts."""

    def __init__(self, source: Table, parts: list[str]) -> None:
        self.source, self._parts = source, parts
        quoted = (
            '"{}"'.format(p.replace('"', '""')) if split_names(p) != [p] else p for p in parts
        )
        self.column = ",".join(quoted)
        self.name, self.columns = source.name, [*source.columns, self.column]
        self.notes, self.arrow_types = source.notes, source.arrow_types

    def batches(self, size: int) -> Iterator[Rows]:
        return self.batches_of(self.columns, size)

    def batches_of(self, names: Collection[str], size: int) -> Iterator[Rows]:
        for rows in self.source.batches_of(self._sources(names), size):
            cells = list(by_row({part: rows.columns[part] for part in self._parts}))
            yield Rows(rows.columns | {self.column: cells}, rows.places)

    def fingerprint(self) -> str:
        return self.fingerprint_of(self.columns)

    def fingerprint_of(self, names: Collection[str]) -> str:
        return f"{self.source.fingerprint_of(self._sources(names))} {self.column}"

    def _sources(self, names: Collection[str]) -> set[str]:
        return {*names, *self._parts} - {self.column}


def split_names(names: str) -> list[str]:
    """Read "a,b,c" as a line of a CSV file, so that a name with a comma can be given in quotes."""
    return [name for line in csv.reader([names.replace("\n", " ")]) for name in line]


def describe(columns: dict[str, str]) -> str:
    return ", ".join(f"{role.replace('_', ' ')} from {name!r}" for role, name in columns.items())


def count_words(text: str) -> float:
    """In scripts without spaces, such as Thai and Chinese, two characters count as a word."""
    return len(text.split(maxsplit=100_000)) + sum(c >= "\u0e00" for c in text[:99]) / 2


def _flag(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def _kind(name: str, values: list[Any]) -> Kind:
    if not values or any(isinstance(value, dict) for value in values):
        return "other"
    if lists := [value for value in values if isinstance(value, list)]:
        return "messages" if any(isinstance(x, dict) for v in lists for x in v) else "list"
    if re.fullmatch(r"(.*[_ ])?(id|idx|index|uuid)|unnamed.*", name.strip().lower()):
        return "identifier"
    texts = [str(value) for value in values]
    if all(map(looks_like_number, values)):
        counts_rows = len(set(texts)) == len(texts) > 5 and all(t.isdigit() for t in texts)
        return "identifier" if counts_rows else "category"
    words = sum(map(count_words, texts))
    varied = len(set(texts)) > len(texts) / 2
    if words / len(texts) >= (2 if varied else 5):
        return "text"
    return "identifier" if len(set(texts)) == len(texts) > 5 else "category"
