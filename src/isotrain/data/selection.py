"""Open one split of a source, whether its files or one of its columns mark the splits."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from isotrain.config.reading import Reading
from isotrain.data.columns import find_column, list_names
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import HELD_OUT, MissingSplitError
from isotrain.data.sources import open_table
from isotrain.data.split_column import SplitColumn, find_split_column, kind_of
from isotrain.data.table import Table
from isotrain.data.views import Renamed, Subset
from isotrain.errors import InputError, counted, did_you_mean


@dataclass(frozen=True)
class Selection:
    whole: Table
    """The source as it was opened, with the rows of every split in its split column."""
    rows: Table
    """The selected rows, with all their columns."""
    ignored: list[str]
    split_column: SplitColumn | None
    notes: list[str]

    @property
    def marking(self) -> list[str]:
        return self.split_column.columns if self.split_column else []

    @property
    def usable(self) -> Table:
        """The selected rows, with the columns that a task may choose from."""
        hidden = {*self.ignored, *self.marking}
        kept = {name: name for name in self.rows.columns if name not in hidden}
        return Renamed(self.rows, kept) if hidden else self.rows


def select(
    source: object,
    reading: Reading,
    split: str | None,
    purpose: Purpose,
    *,
    expected: Sequence[str],
    taken: Callable[[Table], Collection[str]],
    opened: Selection | None = None,
) -> Selection:
    """Like `open_table`, and also apply a split column and --ignore-columns.

    `taken` gives the columns that are not to be read as splits. For prediction, a split column
    applies only if `split` is a name. `opened` is an earlier selection from the same source.
    """
    open_source = partial(open_table, source, reading, expected=expected, purpose=purpose)
    missing = None
    try:
        table = open_source(split=split)
    except MissingSplitError as error:
        missing = error
        try:
            table = opened.whole if opened else open_source()
        except MissingSplitError:
            raise error from None
    found = (find_column(table, name) for name in reading.ignore_columns or ())
    ignored = [name for name in found if name]
    if len(set(ignored)) == len(table.columns):
        raise InputError(f"--ignore-columns leaves no column of {table.name}. Name fewer.")

    named, column = split not in (None, HELD_OUT), None
    if missing and opened:
        column = opened.split_column
    elif named or not purpose.predicting:
        column = find_split_column(table, [*ignored, *taken(table)])
    if column is None:
        if missing:
            raise missing
        return Selection(table, table, ignored, None, table.notes)

    counts, chosen = column.counts, column.matching(split)
    marked = f"{table.name}: {_describe(column)}"
    has_held_out = bool(column.matching(HELD_OUT))
    if not chosen and (missing or (split is None and has_held_out and len(counts) > 1)):
        raise InputError(
            f"{marked} no row as {split or 'train'!r}. Its splits are "
            f"{list_names([name for name in counts if name])}."
            f"{did_you_mean(split or '', counts)} Choose one with {purpose.split_option}."
        )
    if not chosen or len(chosen) == len(counts) or not (named or has_held_out):
        note = f"{marked} {_counted(counts, list(counts))}. All of them are read."
        # Held-out rows in the training data deserve a word, and so do training rows in evaluation.
        expected_here = named or all((kind_of(n) == "train") == (split is None) for n in counts)
        return Selection(table, table, ignored, column, table.notes + [note] * (not expected_here))
    others = [name for name in counts if name not in chosen]
    note = (
        f"{marked} {_counted(counts, chosen)}, which are read, and "
        f"{_counted(counts, others)}, which are not."
    )
    rows = Subset(table, column.mask(chosen))
    return Selection(table, rows, ignored, column, [*table.notes, note])


def ignoring(reading: Reading, columns: Sequence[str]) -> str:
    """The option, as a user would type it, that also ignores `columns`."""
    return f"--ignore-columns {shlex.quote(','.join([*(reading.ignore_columns or ()), *columns]))}"


def _describe(column: SplitColumn) -> str:
    names = list_names(column.columns)
    return f"the columns {names} mark" if column.columns[1:] else f"the column {names} marks"


def _counted(counts: dict[str, int], names: list[str]) -> str:
    return " and ".join(
        f"{counted(counts[name], 'row')} {f'as {name!r}' if name else 'with a blank'}"
        for name in names
    )
