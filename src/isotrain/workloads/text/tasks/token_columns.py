"""Choose the columns of rows that are tokenised already. Text beside the tokens comes first."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from isotrain.data.columns import find_column
from isotrain.errors import InputError
from isotrain.workloads.text.tasks.guessing import ColumnGuesser

IDS = "input_ids"
_LABEL_NAMES = ("labels", "label_ids", "label")
_WRITTEN_LIST = re.compile(r"(tensor|array)?[\[(\s]*-?\d+[,\s]+-?\d[-\d.,\s]*[\])]*|\[-?\d*\]")


def ids_column(guesser: ColumnGuesser) -> str | None:
    """The column of tokens, unless the user has named a column to read in its place."""
    return None if guesser.named.keys() - {"label"} else _list_column(guesser, IDS)


def unless_tokenised(
    guesser: ColumnGuesser, choose: Callable[[], dict[str, str]], *, labelled: bool
) -> dict[str, str] | None:
    """Return the columns of text that `choose` finds, or None if the tokens are to be read."""
    if (ids := ids_column(guesser)) is None:
        return choose()
    # A model that was trained on tokens is scored on them, as their labels may mark the answers.
    if not (labelled and IDS in guesser.remembered):
        with suppress(InputError):
            columns = choose()
            if ids not in (name for role, name in columns.items() if role != "label"):
                return columns
    if not labelled:
        raise InputError(
            f"{guesser.table.name} has tokens in {ids!r}, and prediction needs text. Decode the "
            "tokens, or name a column of text with --text-column."
        )
    return None


def token_columns(guesser: ColumnGuesser, *more: str) -> dict[str, str]:
    """The tokens, their mask, and those of the roles in `more` that the table has."""
    found = {role: _list_column(guesser, role) for role in (IDS, "attention_mask", *more)}
    return {role: name for role, name in found.items() if name}


def language_columns(guesser: ColumnGuesser) -> dict[str, str]:
    """`token_columns`, with the labels of single tokens under any name that transformers takes."""
    labels = next(filter(None, (_list_column(guesser, name) for name in _LABEL_NAMES)), None)
    return token_columns(guesser) | ({"labels": labels} if labels else {})


def holds_lists(guesser: ColumnGuesser, column: str) -> bool:
    """Lists that are written as text count, so that they are refused and not learnt as text."""
    return any(map(_is_list, guesser.first_values(column)))


def _list_column(guesser: ColumnGuesser, name: str) -> str | None:
    column = find_column(guesser.table, name)
    return column if column and holds_lists(guesser, column) else None


def _is_list(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_WRITTEN_LIST.fullmatch(value[:200].strip()))
    return isinstance(value, list)
