"""Find a column by name, ignoring case, spaces and underscores."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from isotrain.config.options import flag
from isotrain.data.table import Table
from isotrain.errors import InputError, did_you_mean

_MOST_LISTED = 30


def name_key(name: str) -> str:
    """Normalise a name for comparison, so that "Review Text" matches "review_text"."""
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


_column_key = lru_cache(maxsize=2**15)(name_key)
"""Each search for a usual name goes through all of a table's columns."""


def list_names(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:_MOST_LISTED])
    hidden = len(names) - _MOST_LISTED
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown


def find_column(table: Table, name: str) -> str | None:
    """Return the column called `name`, or else the only one with the same `name_key`."""
    if name in table.columns:
        return name
    alike = _alike(table, name)
    return alike[0] if len(alike) == 1 else None


def require_column(table: Table, name: str, option: str) -> str:
    """Like `find_column`, but if there is no match, raise an error that points to `option`."""
    if (found := find_column(table, name)) is not None:
        return found
    option = option if option.startswith("-") else flag(option)
    if alike := _alike(table, name):
        raise InputError(
            f"{table.name} has several columns like {name!r}: {list_names(alike)}. "
            f"Give the exact one with {option}."
        )
    guess = did_you_mean(name, table.columns) or did_you_mean(name.upper(), table.columns)
    raise InputError(
        f"{table.name} has no column {name!r}. Its columns are {list_names(table.columns)}."
        f"{guess} Choose one with {option}."
    )


def _alike(table: Table, name: str) -> list[str]:
    key = name_key(name)
    return [column for column in table.columns if _column_key(column) == key]
