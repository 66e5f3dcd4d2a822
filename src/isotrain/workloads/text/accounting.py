"""Account for the columns that a task doesn't read: name them, or refuse to train without them."""

import re
import shlex
from collections.abc import Collection

from isotrain.config.commands import TrainOptions
from isotrain.config.reading import Reading
from isotrain.data.columns import find_column, list_names, name_key, require_column
from isotrain.data.selection import Selection, ignoring
from isotrain.data.table import Table
from isotrain.data.values import is_blank, looks_like_number
from isotrain.data.views import BATCH_ROWS
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.workloads.text.chat.conversations import is_chat
from isotrain.workloads.text.chat.messages import MEDIA_FIELDS
from isotrain.workloads.text.tasks.guessing import ColumnGuesser, split_names
from isotrain.workloads.text.tasks.preferences import refuse_bad_answers
from isotrain.workloads.text.tasks.token_columns import IDS

_ROW_WEIGHT = re.compile(r"(sample|example|instance|row|loss|train|training|label|class)-?weights?")
_ANY_WEIGHT = re.compile(r"weights?")
_LOSS_MASK = re.compile(r"(loss|completion|assistant|label)-?masks?")
_MEDIA_PLACE = re.compile(r"<(image|audio|video)>")
_FEW_WEIGHTS = 5


def check_ignored(reading: Reading, named: dict[str, str], *tables: Table) -> None:
    """Refuse a name in --ignore-columns that no table has, or that another option needs."""
    for name in reading.ignore_columns or ():
        if not any(find_column(table, name) for table in tables):
            require_column(tables[0], name, "ignore_columns")
        for role, column in named.items():
            if find_column(tables[0], name) == (find_column(tables[0], column) or column):
                raise InputError(
                    f"{name!r} is in --ignore-columns, and is also the "
                    f"--{role.replace('_', '-')}-column. Remove it from one of them."
                )


def name_unused(
    data: Selection, columns: dict[str, str], emit: Listener, known: Collection[str] = ()
) -> list[str]:
    """Announce and return the unused columns. Says nothing if all of them are `known`."""
    used = {*_used(data.whole, columns), *data.marking}
    unused = [name for name in data.whole.columns if name not in used]
    if set(unused) - set(known):
        subject = "the columns {} are" if unused[1:] else "the column {} is"
        weights = [name for name in unused if mentions_weight(name)]
        remark = f" Rows are not weighted by {weights[0]!r}." if weights else ""
        if IDS in unused and IDS in data.usable.columns:
            texts = ",".join(name for role, name in columns.items() if role != "label")
            remark += f" To read the tokens instead, give --ignore-columns {shlex.quote(texts)}."
        emit(Notice(f"{data.whole.name}: {subject.format(list_names(unused))} not used.{remark}"))
    return unused


def refuse_meaningful(
    guesser: ColumnGuesser, columns: dict[str, str], options: TrainOptions
) -> None:
    """Refuse training data if a column plainly changes what its rows teach, and nobody asked."""
    table, reading = guesser.table, options.only(Reading)
    if "verdict" in columns and options.task is None:
        refuse_bad_answers(table, columns["verdict"], reading)
    label = None if "label" in guesser.named else columns.get("label")
    used = _used(table, columns)
    for name in (name for name in table.columns if name not in used):
        key, ignore = name_key(name), ignoring(reading, [name])
        if _LOSS_MASK.fullmatch(key):
            raise InputError(
                f"The column {name!r} of {table.name} says which tokens to learn, and isotrain "
                f"can't follow it. To train without that mask, give {ignore}."
            )
        if (
            key in MEDIA_FIELDS
            and _asks_about_it(guesser, columns)
            and any(guesser.first_values(name))
        ):
            raise InputError(
                f"The column {name!r} of {table.name} goes with the prompts, but isotrain reads "
                f"only text. To train on the text alone, give {ignore}."
            )
        if _holds_row_weights(table, name):
            raise InputError(
                f"The column {name!r} of {table.name} looks like a weight for each row, and "
                "isotrain can't weight single rows. Remove the rows that shouldn't count and "
                f"repeat those that should count more. To count every row equally, give {ignore}."
            )
        if label and _is_numbered(name, label) and (place := _first_other(table, name, label)):
            both = ",".join(c for c in table.columns if c == label or _is_numbered(c, label))
            raise InputError(
                f"{place}: the row has a second label in the column {name!r}. To learn all of a "
                f"row's labels, give --task multi-label --label-column {shlex.quote(both)}. To "
                f"learn only {label!r}, give {ignore}."
            )


def _used(table: Table, columns: dict[str, str]) -> set[str]:
    """The task's columns, with those that were joined to make its labels."""
    label = columns.get("label", "")
    parts = split_names(label)
    return {*columns.values(), *(parts if set(parts) <= set(table.columns) else ())}


def _asks_about_it(guesser: ColumnGuesser, columns: dict[str, str]) -> bool:
    """A chat beside a picture is about that picture, and so is a prompt with a place for it."""
    prompts = guesser.samples[columns["prompt"]] if "prompt" in columns else []
    return any(is_chat(prompt) or _MEDIA_PLACE.search(str(prompt)) for prompt in prompts)


def mentions_weight(column: str) -> bool:
    """Only such a column can hold row weights. Its values decide whether it does."""
    return bool(_ANY_WEIGHT.search(name_key(column)))


def _holds_row_weights(table: Table, column: str) -> bool:
    sure = bool(_ROW_WEIGHT.fullmatch(name_key(column)))
    if not sure and not _ANY_WEIGHT.fullmatch(name_key(column)):
        return False
    weights: set[float] = set()
    lowest, highest = float("inf"), float("-inf")
    for rows in table.batches_of([column], BATCH_ROWS):
        for value in (value for value in rows.columns[column] if not is_blank(value)):
            if (weight := _number(value)) is None:
                return False
            lowest, highest = min(lowest, weight), max(highest, weight)
            if len(weights) <= _FEW_WEIGHTS:
                weights.add(weight)
    if len(weights) < 2:
        return 0 in weights
    # A plain `weight` may be in kilograms. Row weights have a few values from 0, or end at 1.
    return sure or (lowest == 0 and len(weights) <= _FEW_WEIGHTS) or (lowest >= 0 and highest == 1)


def _number(value: object) -> float | None:
    try:
        return float(str(value).replace(",", ".")) if looks_like_number(value) else None
    except ValueError:  # Grouped digits and percentages are amounts.
        return None


def _is_numbered(name: str, label: str) -> bool:
    """Whether `name` is `label` with a number or an ordinal: label_2, label.1, second_label."""
    key = re.escape(name_key(label))
    return bool(re.fullmatch(rf"{key}[.-]?\d+|second(ary)?-?{key}", name_key(name)))


def _first_other(table: Table, column: str, label: str) -> str | None:
    """The place of the first row whose value in `column` is neither blank nor its label."""
    for rows in table.batches_of([column, label], BATCH_ROWS):
        cells = zip(rows.columns[column], rows.columns[label], rows.places, strict=True)
        for other, own, place in cells:
            if not is_blank(other) and other != own:
                return place
    return None
