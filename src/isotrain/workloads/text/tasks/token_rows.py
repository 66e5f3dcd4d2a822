"""Read rows that are tokenised already: check their cells, and take their padding off."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotrain.data.cache import Encoded, Example, Tally
from isotrain.data.table import Rows, by_row
from isotrain.data.values import excerpt, is_blank
from isotrain.errors import InputError
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.batches import IGNORED
from isotrain.workloads.text.tasks.token_columns import IDS

TokenRow = dict[str, NDArray[np.int32]]
"""A row's "input_ids", and any "labels" or "token_type_ids". All have one length."""

_ROLES = (IDS, "labels", "attention_mask", "token_type_ids")


def read_token_rows(task: Task, rows: Rows, tally: Tally) -> Iterator[tuple[TokenRow, str]]:
    """Yield every row with its place. A blank row has no tokens."""
    # `prepare` may have a tokenizer and no model.
    known, config = len(task.tokenizer), task.config and task.config.get_text_config()
    vocabulary = getattr(config, "vocab_size", None) or known
    segments = max(getattr(config, "type_vocab_size", None) or 0, 2)
    limits = dict(zip(_ROLES, (vocabulary, vocabulary, 2, segments), strict=True))
    # How many in a row suggest padding. Scripts often pad with 0, which may be an ordinary token.
    fillers = {0: 4, task.tokenizer.eos_token_id: 2, task.tokenizer.pad_token_id: 2}
    columns = {role: rows.columns[role] for role in _ROLES if role in rows.columns}
    for cells, place in zip(by_row(columns), rows.places, strict=True):
        if is_blank(cells.get("attention_mask")):
            cells.pop("attention_mask", None)
        row = {role: _numbers(cell, limits[role], role, place) for role, cell in cells.items()}
        for role, values in row.items():
            if len(values) != len(row[IDS]):
                raise InputError(
                    f"{place}: {IDS} has {len(row[IDS]):,} entries and {role} has "
                    f"{len(values):,}. Give one for each token."
                )
        row = _unpadded(row, place, tally)
        if "labels" in row:
            _check_alignment(row[IDS], row["labels"], place, tally)
        if _looks_padded(row, fillers):
            tally.add("with what looks like padding, which no attention_mask marks", place)
        if row[IDS].max(initial=0) >= known:
            tally.add("with ids that the tokenizer lacks, so perhaps from another one", place)
        yield row, place


def count_targets(row: TokenRow) -> int:
    """For a causal model, which has nothing to predict a row's first token from."""
    return int((row.get("labels", row[IDS])[1:] != IGNORED).sum())


def as_example(row: TokenRow) -> Example:
    return {role: array("i", values.tobytes()) for role, values in row.items()}


def without_enclosing(ids: NDArray[Any], before: list[int], after: list[int]) -> list[NDArray[Any]]:
    """Split a row into `before`, its own tokens and `after`. One that it lacks comes back empty."""
    start = len(before) if ids[: len(before)].tolist() == before else 0
    end = max(len(ids) - len(after), start)
    return np.split(ids, [start, end if ids[end:].tolist() == after else len(ids)])


@dataclass
class WholeRows(Encoded):
    """Tokenised rows that are not yet cut to --max-length, with one example for each."""

    places: list[str] = field(default_factory=list)
    block_size: int = 0

    def blocks(self) -> Encoded:
        """Cut each row by itself. Blocks without a target, as in a long prompt, are left out."""
        blocks, size = Encoded(), self.block_size
        blocks.tally.merge(self.tally)
        for example, place in zip(self.examples, self.places, strict=True):
            row = {role: np.asarray(values, np.int32) for role, values in example.items()}
            before = len(blocks.examples)
            for start in range(0, len(row[IDS]), size):
                block = {role: values[start : start + size] for role, values in row.items()}
                if targets := count_targets(block):
                    blocks.add(as_example(block), targets)
            if len(blocks.examples) == before:
                blocks.tally.add("skipped for having no token to learn", place)
                continue
            blocks.rows_used += 1
            if len(row[IDS]) > size:
                blocks.tally.add(f"cut into blocks of --max-length {size}", place)
        return blocks


def _numbers(cell: Any, limit: int, role: str, place: str) -> NDArray[np.int32]:
    """A cell's numbers, which must be from 0 to below `limit`, or IGNORED among labels."""
    if is_blank(cell):
        return np.empty(0, np.int32)
    if isinstance(cell, str):
        raise InputError(
            f"{place}: {role} holds text, {excerpt(cell)}, where a list of numbers is needed. "
            "Save the rows as JSON Lines or Parquet, which keep lists as lists."
        )
    if not isinstance(cell, list):
        raise InputError(f"{place}: {role} holds {excerpt(cell)}. Give a number for each token.")
    values = _whole_numbers(cell, role, place)
    wrong = (values < 0) | (values >= limit)
    if role == "labels":
        wrong &= values != IGNORED
    if wrong.any():
        value = cell[int(wrong.argmax())]
        raise InputError(f"{place}: {role} holds {value}. {_remedy(role, value, limit)}")
    return values.astype(np.int32)


def _whole_numbers(cell: list[Any], role: str, place: str) -> NDArray[Any]:
    with suppress(TypeError, OverflowError):
        return np.asarray(array("q", cell))
    for value in cell:  # A frame turns whole numbers into floats if any row has a gap.
        if not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
            raise InputError(
                f"{place}: {role} holds {excerpt(value)}, which is not a whole number. Give one "
                "flat list of whole numbers."
            )
    return np.array(cell, object)


def _remedy(role: str, value: float, limit: int) -> str:
    if role not in (IDS, "labels"):
        return f"Give numbers from 0 to {limit - 1}."
    if value < 0:
        return f"A token can't be negative. Mark what is not to be learnt with {IGNORED} in labels."
    return (
        f"The model's tokens end at {limit - 1:,}. Use the model's own tokenizer, or give the "
        "rows' --tokenizer together with --from-scratch."
    )


def _unpadded(row: TokenRow, place: str, tally: Tally) -> TokenRow:
    if (mask := row.pop("attention_mask", None)) is None:
        return row
    kept = np.flatnonzero(mask)
    if len(kept) and kept[-1] - kept[0] >= len(kept):
        tally.add("with tokens in the middle that attention_mask takes out", place)
    return {role: values[kept] for role, values in row.items()}


def _check_alignment(ids: NDArray[Any], labels: NDArray[Any], place: str, tally: Tally) -> None:
    differs = (labels != IGNORED) & (labels != ids)
    if not differs.any():
        return
    are_next = (labels[:-1] == ids[1:])[differs[:-1]]
    if 2 * are_next.sum() > len(are_next):
        raise InputError(
            f"{place}: each label is the token after its position, so the labels are shifted "
            "already, and the model would learn to skip a token. Give each label at its own "
            "token's position, as for transformers. To learn every token, leave the labels out."
        )
    tally.add("with labels that are not the tokens at the same positions", place)


def _looks_padded(row: TokenRow, fillers: dict[int, int]) -> bool:
    ids = row[IDS]
    # In a causal model, padding at the end does no harm unless it is learnt.
    harmless = "labels" in row and (row["labels"][-1:] == IGNORED).all()
    ends = [ids] if harmless else [ids, ids[::-1]]
    runs = ((end, fillers.get(int(end[0]))) for end in ends if len(end))
    return any(run and len(end) > run and (end[:run] == end[0]).all() for end, run in runs)
