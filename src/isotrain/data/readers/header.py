"""Find the header row of a CSV file or an Excel sheet, if it has one."""

import re
from collections.abc import Sequence
from statistics import median_high

from isotrain.data.columns import name_key
from isotrain.data.values import excerpt, looks_like_number
from isotrain.errors import InputError

Record = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""

_MOST_ROWS_ABOVE = 30
_CONVINCING = 3
_USUAL_NAMES = re.compile(
    r"(id|idx|index|text|label|sentence|category|class|target|score|rating|prompt|completion"
    r"|question|answer|input|output|instruction|response|review|sentiment|content|comment"
    r"|message|tweet|intent|premise|hypothesis|token|tag|body|document|query|utterance)s?[\dab]?"
)
_MISSING = {"na", "n/a", "nan", "null", "none", "-", "?", "#n/a"}


def is_usual_name(cell: str, expected: Sequence[str]) -> bool:
    if len(cell) > 500 or cell.startswith("__label__"):
        return False
    key = name_key(cell)
    return bool(_USUAL_NAMES.fullmatch(key)) or any(key == name_key(name) for name in expected)


def filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def find_header(sample: list[Record], expected: Sequence[str], place: str) -> tuple[int, bool]:
    """Return the header's line number (0 if there is none) and whether that is certain.

    `sample` holds the first non-empty rows. `place` starts a message, as in "train.csv, line".
    """
    rows = [cells for _, cells in sample]
    usual_fill = median_high(filled(cells) for cells in rows[len(rows) // 2 :])
    usual_width = median_high(len(cells) for cells in rows[len(rows) // 2 :])
    top = range(min(len(rows), _MOST_ROWS_ABOVE))

    def vote(index: int) -> int:
        return _vote(rows[index], rows[index + 1 :], expected)

    hits = [sum(is_usual_name(cell, expected) for cell in rows[index]) for index in top]
    named = hits.index(max(hits))
    if (
        hits[named]
        and filled(rows[named]) * 2 >= usual_fill
        and _only_titles_above(sample, named, hits[named])
        and vote(named) > 0
    ):
        return sample[named][0], vote(named) >= _CONVINCING

    needed = max(usual_fill, min(2, max(filled(rows[index]) for index in top)))
    first = next((index for index in top if filled(rows[index]) >= needed), 0)
    verdict = vote(first)
    if verdict > 0:
        return sample[first][0], verdict >= _CONVINCING
    for index in range(first):
        # A header may leave a column unnamed, as pandas does with its index.
        if (
            len(rows[index]) == usual_width
            and filled(rows[index]) * 2 >= needed
            and vote(index) > 0
        ):
            return sample[index][0], False
    numbered = any(re.fullmatch(r"column_\d+", name) for name in expected)
    if (verdict < 0 or numbered) and all(len(cells) == usual_width for cells in rows[:first]):
        return 0, True
    if verdict == 0 and not any(_is_sentence(cell) for cell in rows[first]):
        return sample[first][0], False
    number = sample[first if verdict == 0 else 0][0]
    doubt = (
        f"{place} {number}: can't tell whether {excerpt(dict(sample)[number])} names the columns."
    )
    if len(dict(sample)[number]) != usual_width:
        raise InputError(
            f"{doubt} If it is a title, delete it, or give --header-row with the number of the "
            "row that names them."
        )
    without = "give --header-row 0" if number == sample[0][0] else "delete the lines above it"
    raise InputError(
        f"{doubt} Give --header-row {number} if it does, or the number of the row that does. If "
        f"there is no header, {without}."
    )


def _only_titles_above(sample: list[Record], index: int, hits: int) -> bool:
    number, cells = sample[index]
    if index == 0 or hits >= 2:
        return True
    if hits == filled(cells) and number > sample[index - 1][0] + 1 and index <= 3:
        return True
    return all(
        filled(above) < filled(cells) or above[0].rstrip().endswith(":")
        for _, above in sample[:index]
    )


def _vote(row: list[str], below: list[list[str]], expected: Sequence[str]) -> int:
    """Score `row`: positive if it looks like a header, negative if it resembles the rows below."""
    counting = [str(position) for position in range(len(row))]
    if len(row) > 1 and row == counting and not all(map(looks_like_number, (below or [row])[0])):
        return 1  # pandas names unnamed columns 0, 1, 2 and so on.
    below = [cells for cells in below if cells != row]
    total = 0
    for position, cell in enumerate(row[:50]):
        column = [cells[position].strip() for cells in below if position < len(cells)]
        if cell.strip():
            total += _vote_cell(cell.strip(), [value for value in column if value], expected)
        elif position == 0 and column and all(value.isdigit() for value in column):
            total += 1  # pandas leaves the header of its index column blank.
    return total


def _vote_cell(cell: str, column: list[str], expected: Sequence[str]) -> int:
    if cell in column:
        return -2
    if is_usual_name(cell, expected):
        return 3 if is_usual_name(cell, ()) else 5
    some = column[:50]
    if looks_like_number(cell):
        return -2
    if some and sum(map(looks_like_number, some)) >= 0.7 * len(some):
        return 0 if cell.lower() in _MISSING else 2
    vote = int(len(column) >= 4 and len(set(column)) * 2 <= len(column))
    if _is_sentence(cell):
        return vote - 1
    return vote + int(len(some) >= 2 and all(map(_is_sentence, some)))


def _is_sentence(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) > 40 or len(cell.split()) >= 4 or cell.endswith(tuple(".!?\u3002\uff01\uff1f"))
