"""Find and read the columns of queries and their passages."""

import re
from itertools import count
from typing import Any

from isotrain.data.table import Rows, by_row
from isotrain.data.values import as_text, is_blank
from isotrain.errors import InputError
from isotrain.workloads.text.tasks.guessing import TEXT_NAMES, ColumnGuesser
from isotrain.workloads.text.tasks.sequence import label_column
from isotrain.workloads.text.tasks.words import QUOTED, parse_list

_QUERY_NAMES = ("query", "anchor", "question")
_POSITIVE_NAMES = ("positive", "pos", "positive_passage")
_PASSAGE_NAMES = (*_POSITIVE_NAMES, "passage", "document", "context", "answer")
_NEGATIVE_NAMES = ("negative", "negatives", "neg", "hard_negative", "negative_passage")
_NUMBERED_NEGATIVE = re.compile(r"negative[ _-]?\d+", re.IGNORECASE)


def has_pairs(guesser: ColumnGuesser, config: Any) -> bool:
    if guesser.named:
        return bool(guesser.named.keys() & {"query", "positive", "negative"})
    query, positive = (
        guesser.by_name("query", _QUERY_NAMES),
        guesser.by_name("positive", _POSITIVE_NAMES),
    )
    if not (query and positive) or guesser.kinds[positive] == "category":
        return False
    # Beside a label, the texts are a pair to classify or to score.
    return label_column(guesser, config) in (None, *pair_columns(guesser).values())


def pair_columns(guesser: ColumnGuesser) -> dict[str, str]:
    """Each column of negatives after the first has a numbered role."""
    negative = guesser.by_name("negative", _NEGATIVE_NAMES)
    numbered = filter(_NUMBERED_NEGATIVE.fullmatch, guesser.table.columns)
    found = [negative, *([] if "negative" in guesser.named else numbered)]
    negatives = list(dict.fromkeys(filter(None, found)))
    positive = guesser.by_name("positive", _PASSAGE_NAMES)
    query = guesser.require("query", _QUERY_NAMES, "text", [*negatives, *filter(None, [positive])])
    positive = positive or guesser.require("positive", (), "text", [*negatives, query])
    roles = (f"negative_{number}" if number > 1 else "negative" for number in count(1))
    return {"query": query, "positive": positive} | dict(zip(roles, negatives, strict=False))


def column_to_embed(guesser: ColumnGuesser) -> dict[str, str]:
    if len(guesser.named) == 1:
        return guesser.named
    usual = {"text": TEXT_NAMES, "query": _QUERY_NAMES, "positive": _PASSAGE_NAMES}
    found = {name: role for role in usual if (name := guesser.by_name(role, usual[role]))}
    if len(found) > 1:
        raise InputError(
            f"Can't tell whether to embed {' or '.join(map(repr, found))}. Name one column: with "
            "--query-column for queries, or with --positive-column for passages."
        )
    return {role: name for name, role in found.items()} or {
        "text": guesser.require("text", (), "text")
    }


def texts_by_row(rows: Rows) -> list[list[str]]:
    """Each row's query, its positive passage, and any negative ones."""
    texts = []
    for row, place in zip(by_row(rows.columns), rows.places, strict=True):
        positives = _listed(row["positive"], place)
        if len(positives) > 1:
            raise InputError(
                f"{place}: the row has {len(positives)} positive passages. Give each its own row, "
                "with the same query."
            )
        cells = {"query": [row["query"]], "positive": positives or [""]}
        cells["negative"] = negatives_of(row, place)
        texts.append([as_text(value, place, role) for role in cells for value in cells[role]])
    return texts


def negatives_of(row: dict[str, Any], place: str) -> list[Any]:
    return [
        text
        for role, cell in row.items()
        if role.startswith("negative")
        for text in _listed(cell, place)
    ]


def _listed(cell: Any, place: str) -> list[Any]:
    """A cell holds one passage or a list of them, which in a CSV file is written out."""
    parsed: Any = parse_list(cell, place, QUOTED) if isinstance(cell, str) else cell
    texts = isinstance(parsed, list) and all(isinstance(each, str | None) for each in parsed)
    return [each for each in (parsed if texts else [cell]) if not is_blank(each)]
