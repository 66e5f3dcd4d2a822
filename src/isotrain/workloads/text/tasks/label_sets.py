"""Find and read each row's set of labels: in a list, in a delimited cell, or as 0/1 values."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from isotrain.data.columns import find_column, list_names, require_column
from isotrain.data.table import Table
from isotrain.data.values import excerpt, is_blank, looks_like_number
from isotrain.data.views import BATCH_ROWS, Subset
from isotrain.errors import InputError
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser, split_names
from isotrain.workloads.text.tasks.labels import label_name, value_key
from isotrain.workloads.text.tasks.words import QUOTED, parse_list

DELIMITERS = "|;,"
"""A column uses the first of these that it has, so that names can hold the later ones."""

PLURAL_NAMES = (
    "labels",
    "tags",
    "categories",
    "classes",
    "topics",
    "genres",
    "intents",
    "emotions",
)
_NAMES = (*PLURAL_NAMES, "label", "tag", "category", "class", "topic", "genre", "intent", "target")
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(
    ("0", "false", "no", "n"), False
)
_BRACKETED = re.compile(r"""\[[^\[\]]*\]|\[\s*['"].*|\{[^{}]*\}|\(\s*(['"].*)?\)""", re.DOTALL)
_FRACTION = re.compile(r"0?\.[0-9]+|[0-9.]+e-[0-9]+")


def sets_column(guesser: ColumnGuesser) -> str:
    """Choose the labels' column. Several 0/1 columns are joined into one."""
    if "label" in guesser.named:
        return guesser.named["label"]
    trained = split_names(guesser.remembered.get("label", ""))
    if trained[1:] and any(find_column(guesser.table, name) for name in trained):
        # The labels of a missing column would count as absent from every row.
        return guesser.join([require_column(guesser.table, n, "label_column") for n in trained])
    flags, usual = flag_columns(guesser), guesser.by_name("label", _NAMES)
    if usual and not (usual in flags and flags[1:]):
        return usual
    text = guesser.by_name("text", TEXT_NAMES)
    free = [name for name in guesser.kinds if name != text and name not in guesser.named.values()]
    fitting = [n for n in free if guesser.kinds[n] == "list" or looks_like_sets(guesser.samples[n])]
    if flags[1:] and fitting:
        raise InputError(
            f"Can't tell whether the labels of {guesser.table.name} are in {list_names(fitting)}, "
            f"or in the 0/1 columns {list_names(flags)}. Name the column, or the columns with "
            "commas between them, with --label-column."
        )
    if flags[1:]:
        return guesser.join(flags)
    if len(fitting) == 1:
        return fitting[0]
    advice = " If each label has a 0/1 column, name them all, with commas between them."
    return guesser.require("label", (), "category", [text] if text else [], advice)


def flag_columns(guesser: ColumnGuesser) -> list[str]:
    """Judged by most values, so that a wrong one is reported and its column is not left out."""
    flags = []
    for name in [*guesser.of_kind("category"), *guesser.of_kind("other")]:
        values = guesser.first_values(name)
        if sum(flag_of(value) is not None for value in values) > 0.9 * len(values):
            flags.append(name)
    return [name for name in guesser.kinds if name in flags]


def flag_of(value: object) -> bool | None:
    """Whether a cell says yes or no. None if it says something else."""
    return _FLAGS.get(value_key(str(value).strip()).lower())


def looks_like_sets(values: Iterable[object]) -> bool:
    """Whether different values are combinations of the same few labels."""
    cells = {value.strip() for value in values if isinstance(value, str)}
    if any(cell.startswith(("['", '["', "('")) for cell in cells):
        return True
    sets = [{part.strip("[]{}() ") for part in re.split(r"[|;,]", cell)} for cell in cells]
    uses = Counter(part for parts in sets for part in parts)
    several = [parts for parts in sets if len(parts) > 1]
    if all(map(looks_like_number, cells)):
        # Pairs of ids are usually written in order. Amounts are not, or all end in the same digits.
        pairs = [found for cell in cells if (found := re.fullmatch(r"(\d+),(\d+)", cell))]
        if len({p[2] for p in pairs}) < 3 or any(int(p[1]) >= int(p[2]) for p in pairs):
            return False
    return sum(all(uses[part] > 1 for part in parts) for parts in several) > len(several) / 2


def advice_on_sets(values: Iterable[object], outcome: str) -> list[str]:
    """A notice for a task that takes one value from a column which seems to hold several."""
    notice = (
        f"The labels look like sets of labels, but each cell is read as one {outcome}. To learn "
        "the labels in a cell separately, give --task multi-label."
    )
    return [notice] if looks_like_sets(values) else []


@dataclass(frozen=True)
class LabelSets:
    """How one column is read. That can't be told from a single cell, such as [0, 1] or a blank."""

    delimiter: str | None = None
    known: frozenset[str] = frozenset()
    """The model's labels, which are never split."""
    width: int | None = None
    """The length of the lists, if they have a 0 or a 1 for each label."""
    holds_flags: bool = True
    """Whether joined columns each stand for a label, and don't each hold a label's name."""
    spells_absence: bool = False
    """Whether the column says "not this label" with a 0 or a list, so that a blank is unknown."""

    @classmethod
    def of(cls, table: Table, known: Iterable[str] = ()) -> "LabelSets":
        while isinstance(table, Subset):  # Held-out rows must be read as the rest of their file is.
            table = table.source
        names, marks = frozenset(known), set[str]()
        cells: Counter[str] = Counter()
        columns: set[str] = set()
        has_lists = False
        for value, _ in _cells(table):
            if isinstance(value, dict):
                columns.update(value)
                cells.update(str(each) for each in value.values() if not is_blank(each))
            elif _is_list(value):
                has_lists = True
            elif isinstance(value, str) and value.strip() not in names:
                marks.update(mark for mark in DELIMITERS if mark in value)
        if columns:
            if _hold_names(columns, cells):
                return cls(holds_flags=False)
            return cls(spells_absence=False in map(flag_of, cells))
        # Beside real lists, a plain cell is one label. fastText's files are read like that.
        delimiter = None if has_lists else next((m for m in DELIMITERS if m in marks), None)
        width = cls(delimiter, names)._multi_hot_width(table)
        is_empty = not any(_cells(table))  # A file that nobody has labelled yet.
        return cls(delimiter, names, width, spells_absence=has_lists or bool(width) or is_empty)

    def read(self, value: Any, place: str) -> dict[str, bool] | None:
        """The labels that a cell mentions, and whether each applies. None for an unlabelled row."""
        if is_blank(value):
            return None if self.spells_absence else {}
        if isinstance(value, dict) and self.holds_flags:
            return self._flags(value, place)
        items = self._items(list(value.values()) if isinstance(value, dict) else value, place)
        if self.width is None:
            return dict.fromkeys(filter(None, items), True)
        if len(items) != self.width:
            raise InputError(
                f"{place}: the labels are {excerpt(value)}, but other rows have a 0 or a 1 for "
                f"each of {self.width} labels. Give every row that many, or give label names."
            )
        return self._flags({str(number): item for number, item in enumerate(items)}, place)

    def _flags(self, cells: dict[str, Any], place: str) -> dict[str, bool] | None:
        if self.spells_absence and all(map(is_blank, cells.values())):
            return None
        flags = {}
        for name, value in cells.items():
            flag = False if is_blank(value) and not self.spells_absence else flag_of(value)
            if flag is None:
                raise InputError(
                    f"{place}: the value for the label {name!r} is "
                    f"{'blank' if is_blank(value) else excerpt(value)}, where a 0 or a 1 is "
                    "needed. Correct it, or remove the row."
                )
            flags[label_name(name, place)] = flag
        return flags

    def _items(self, value: Any, place: str) -> list[str]:
        if isinstance(value, str) and _is_list(value):
            text = value.strip()
            if "'" in text or '"' in text:
                value = parse_list(text if text[0] == "[" else f"[{text[1:-1]}]", place, QUOTED)
                if value is None:
                    raise InputError(
                        f"{place}: the labels look like a list, but can't be read as one. Write "
                        "them as JSON, or with only commas between them."
                    )
            else:
                # NumPy prints numbers without commas, and some with a bare point: [0. 1.]
                numbers = re.fullmatch(r"([-+.\de\s]|True|False)*", text[1:-1])
                value = (
                    list(map(value_key, text[1:-1].split())) if numbers else text[1:-1].split(",")
                )
        elif isinstance(value, str) and value.strip() not in self.known and self.delimiter:
            value = value.split(self.delimiter)
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise InputError(
                f"{place}: the labels are {excerpt(value)}. Give a flat list of names or numbers."
            )
        return [label_name(item, place) for item in items]

    def _multi_hot_width(self, table: Table) -> int | None:
        """Ids don't repeat within a row, and a column of ids has more than [0, 1] and [1, 0]."""
        lengths: Counter[int] = Counter()
        repeating = fractions = 0
        for value, place in _cells(table):
            items = self._items(value, place)
            lengths[len(items)] += 1
            flags = [key for key in map(value_key, items) if key in ("0", "1", "false", "true")]
            repeating += len(set(flags)) < len(flags)
            soft = sum(bool(_FRACTION.fullmatch(item)) for item in items)
            fractions += len(flags) + soft == len(items) > 1
        rows = lengths.total()
        is_hot = rows and (repeating > rows / 2 or fractions == rows)
        return lengths.most_common(1)[0][0] if is_hot else None


def joined_labels(names: Iterable[str], marks: str) -> list[str]:
    """The names that are other names joined by one of `marks`, such as "a,b" beside "a" and "b"."""
    names = dict.fromkeys(names)
    parts = {name: re.split(rf"\s*[{re.escape(marks)}]\s*", name) for name in names}
    return [name for name in names if parts[name][1:] and names.keys() >= set(parts[name])]


def _hold_names(columns: set[str], cells: Counter[str]) -> bool:
    """Whether joined columns are like label_1 and label_2, with a label's name in each cell."""
    stems = {re.sub(r"second(ary)?|[\W\d_]", "", name.lower()) for name in columns}
    names = [cell for cell in cells if flag_of(cell) is None and not _FRACTION.fullmatch(cell)]
    return len(stems) == 1 and sum(cells[name] for name in names) > cells.total() / 2


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (
        isinstance(value, str) and bool(_BRACKETED.fullmatch(value.strip()))
    )


def _cells(table: Table) -> Iterable[tuple[Any, str]]:
    for rows in table.batches_of(["label"], BATCH_ROWS):
        pairs = zip(rows.columns["label"], rows.places, strict=True)
        yield from ((value, place) for value, place in pairs if not is_blank(value))
