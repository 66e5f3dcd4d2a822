"""Find a column that says which split each row belongs to, such as `split` or `is_test`."""

import re
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from isotrain.data.columns import name_key
from isotrain.data.readers.split_names import SPLIT_WORDS
from isotrain.data.readers.splits import ALL, HELD_OUT
from isotrain.data.table import Rows, Table
from isotrain.data.values import is_blank
from isotrain.data.views import BATCH_ROWS, Mask

_KINDS = {word: kind for kind, words in SPLIT_WORDS.items() for word in words}
# Matches "dev", "train set", "val2017", "test_matched" and "PublicTest" in lower case.
_SPLIT_NAME = re.compile(
    rf"(?:[a-z]+[_-]|public ?|private ?)??({'|'.join(_KINDS)})(?:[ ]?(?:set|data|\d+)|[_-]\w+)?"
)
_SURE_NAME = re.compile(r".*split(name|type)?")
_USUAL_NAME = re.compile(r"(data)?(set|subset|partition|part|fold)|usage|(ml)?use|phase|stage|mode")
_FLAG_NAME = re.compile(r"(?:is|in|for)-?(.+?)(?:set|row)?")
_TRUTH = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False),
}
_MOST_SPLITS = 30
_TOP_ROWS = 16


@dataclass
class SplitColumn:
    """Each row's split, in one byte. A blank cell has the split "", which is trained on."""

    columns: list[str]
    """One column of split names, or any number of flags such as `is_valid` and `is_test`."""
    read: "partial[list[str]]"
    _codes: "array[int]" = field(default_factory=lambda: array("B"))
    _code_of: dict[str, int] = field(default_factory=dict)

    def add(self, rows: Rows) -> bool:
        """Note the splits of the next rows. Returns False if there are too many to be splits."""
        codes = [self._code_of.setdefault(name, len(self._code_of)) for name in self.read(rows)]
        if len(self._code_of) > _MOST_SPLITS:
            return False
        self._codes.extend(codes)
        return True

    @property
    def counts(self) -> dict[str, int]:
        counts = np.bincount(np.frombuffer(self._codes, np.uint8)).tolist()
        return dict(zip(self._code_of, counts, strict=True))

    def matching(self, wanted: str | None) -> list[str]:
        """The splits that an option selects. "dev" finds "validation", as it does in a folder."""
        if wanted == ALL:
            return list(self._code_of)
        if wanted == HELD_OUT:
            return self.matching("validation") or self.matching("test")
        wanted = _cell(wanted or "train")
        if wanted in self._code_of and _KINDS.get(wanted) != "train":
            return [wanted]
        kind = _KINDS.get(wanted)
        return [name for name in self._code_of if kind and kind_of(name) == kind]

    def mask(self, names: list[str]) -> Mask:
        chosen = np.array([name in names for name in self._code_of])
        mask: Mask = chosen[np.frombuffer(self._codes, np.uint8)]
        return mask


def kind_of(split: str) -> str | None:
    """Return "train", "validation" or "test", or None for any other split."""
    found = _SPLIT_NAME.fullmatch(split or "train")
    return _KINDS[found[1]] if found else None


def find_split_column(table: Table, taken: Collection[str]) -> SplitColumn | None:
    """Look at all columns but `taken`. The whole table is read only if one may hold splits."""
    unavailable = set(map(name_key, taken))
    if (top := next(table.batches(_TOP_ROWS), None)) is None:
        return None
    free = [n for n in table.columns if name_key(n) not in unavailable and not _ruled_out(n, top)]
    if not free:
        return None
    batches = table.batches_of(free, BATCH_ROWS)
    first = next(batches)
    named = [name for name in free if _may_name_splits(name, first)]
    named.sort(key=lambda name: not _SURE_NAME.fullmatch(name_key(name)))
    candidates = [SplitColumn([name], partial(_names, name)) for name in named]
    if flags := {name: kind for name in free if (kind := _flagged_kind(name, first))}:
        candidates.append(SplitColumn(list(flags), partial(_flagged, flags)))
    rows: Rows | None = first
    while rows and (candidates := [each for each in candidates if each.add(rows)]):
        rows = next(batches, None)
    return next(filter(_holds_splits, candidates), None)


def _cell(value: object) -> str:
    return "" if is_blank(value) else str(value).strip().casefold()


def _names(column: str, rows: Rows) -> list[str]:
    return [_cell(value) for value in rows.columns[column]]


def _has_usual_name(column: str) -> bool:
    return any(pattern.fullmatch(name_key(column)) for pattern in (_SURE_NAME, _USUAL_NAME))


def _ruled_out(column: str, top: Rows) -> bool:
    """Whether the name and the first value show that a column marks no splits."""
    first = next(filter(None, map(_cell, top.columns[column])), "train")
    return not (first in _KINDS or _has_usual_name(column) or _flagged_kind(column, top))


def _may_name_splits(column: str, first: Rows) -> bool:
    cells = filter(None, map(_cell, first.columns[column]))
    return _has_usual_name(column) or (next(cells, "") in _KINDS and all(map(kind_of, cells)))


def _flagged_kind(column: str, first: Rows) -> str | None:
    found = _FLAG_NAME.fullmatch(name_key(column))
    kind = _KINDS.get(found[1]) if found else None
    return kind if kind and all(cell in _TRUTH for cell in _names(column, first)) else None


def _flagged(flags: dict[str, str], rows: Rows) -> list[str]:
    splits = ["test" if "train" in flags.values() else "train"] * len(rows)
    # A row with two flags set goes to the split that is kept furthest from training.
    for column in sorted(flags, key=lambda c: ("train", "validation", "test").index(flags[c])):
        for position, cell in enumerate(_names(column, rows)):
            if _TRUTH.get(cell, True):
                splits[position] = flags[column]
    return splits


def _holds_splits(found: SplitColumn) -> bool:
    column, counts = found.columns[0], found.counts
    kinds = {kind_of(split) for split in counts if split}
    if [*map(name_key, found.columns)] == ["isvalid"]:
        # Where most rows have it set, the flag more likely says that a row passed a check.
        return counts.get("validation", 0) <= counts.get("train", 0)
    if found.read.func is _flagged or _SURE_NAME.fullmatch(name_key(column)):
        return bool(kinds - {None})
    has_both = "train" in kinds and bool(kinds & {"validation", "test"})
    if _has_usual_name(column):
        return has_both or (bool(kinds) and None not in kinds)
    return has_both and None not in kinds
