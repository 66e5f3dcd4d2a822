"""Find the rows of the user's data that a tokenised example was made from.

A row may give no example or several, and an example may join several rows. But the examples'
tokens, end to end, are always the rows' tokens, so a position among them identifies a row.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from isotrain.corpus.blocks import Blocks
from isotrain.data.cache import Encoded, TokenCache, cached
from isotrain.data.table import Rows, Table
from isotrain.data.views import BATCH_ROWS
from isotrain.engine.order import Indices
from isotrain.errors import RunError
from isotrain.events import Activity, Listener
from isotrain.workers.base import Launcher
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.token_rows import WholeRows

_EXAMPLES_AT_ONCE = 1 << 20
_MANY_WANTED = 16
"""For this many tokens of a batch, encoding each row once costs less than halving it often."""


def find_places(
    examples: Indices,
    cache: TokenCache,
    table: Table,
    encoder: Encoder,
    launcher: Launcher,
    emit: Listener,
) -> list[tuple[str, str]]:
    """The places of each example's first and last row. `encoder` made `cache` from `table`."""
    firsts = _first_tokens(examples, cache)
    lasts = firsts + cache.lengths(examples) - 1
    found = _locate(np.union1d(firsts, lasts), cache, table, encoder, launcher, emit)
    places = {position: place for position, _, place in found}
    return [(places[first], places[last]) for first, last in zip(firsts, lasts, strict=True)]


def find_rows(
    examples: Indices,
    cache: TokenCache,
    table: Table,
    encoder: Encoder,
    launcher: Launcher,
    emit: Listener,
) -> Indices:
    """The number of the row in which each example begins. `examples` must be in rising order."""
    found = _locate(_first_tokens(examples, cache), cache, table, encoder, launcher, emit)
    return np.fromiter((row for _, row, _ in found), np.int64, len(examples))


def corpus_places(examples: Indices, blocks: Blocks) -> list[tuple[str, str]]:
    """Like `find_places`, for a corpus, which has no rows."""
    firsts = (blocks.start + examples * blocks.size).tolist()
    return [(f"{blocks.name}, from token {first:,}",) * 2 for first in firsts]


def _locate(
    wanted: Indices,
    cache: TokenCache,
    table: Table,
    encoder: Encoder,
    launcher: Launcher,
    emit: Listener,
) -> Iterator[tuple[int, int, str]]:
    """Yield each wanted token's position with its row's number and place, in rising order."""
    start = rows_before = 0
    sizes = _batch_tokens(cache, table, encoder, launcher, emit)
    for size, rows in zip(sizes, table.batches(BATCH_ROWS), strict=True):
        low, high = np.searchsorted(wanted, [start, start + size])
        for position, row in _bisect(rows, range(len(rows)), start, wanted[low:high], encoder):
            yield position, rows_before + row, rows.places[row]
        if high == len(wanted):
            break
        start, rows_before = start + size, rows_before + len(rows)


def _first_tokens(examples: Indices, cache: TokenCache) -> Indices:
    firsts, before = np.zeros_like(examples), 0
    for start in range(0, int(examples.max()) + 1, _EXAMPLES_AT_ONCE):
        lengths = cache.lengths(np.arange(start, min(start + _EXAMPLES_AT_ONCE, len(cache))))
        here = (start <= examples) & (examples < start + len(lengths))
        firsts[here] = before + (lengths.cumsum() - lengths)[examples[here] - start]
        before += int(lengths.sum())
    return firsts


def _batch_tokens(
    cache: TokenCache, table: Table, encoder: Encoder, launcher: Launcher, emit: Listener
) -> list[int]:
    """The tokens in each batch of rows. They are cached, since counting means tokenising."""

    def count() -> Iterator[Encoded]:
        sizes = launcher.preprocess(partial(_count_tokens, encoder), table.batches(BATCH_ROWS))
        for done, size in enumerate(sizes):
            emit(Activity(f"Finding the rows in {table.name}", done * BATCH_ROWS))
            yield Encoded([{"tokens": [size]}], [0])

    key = [table.fingerprint(), cache.folder.name, BATCH_ROWS]
    stored = cached(key, {"tokens": "<i8"}, count)
    sizes = [int(batch["tokens"][0]) for batch in stored.read(np.arange(len(stored)))]
    # A single token at the very end is too short to be a block.
    if sum(sizes) - cache.summary.tokens not in (0, 1):
        raise RunError(f"{table.name} changed while it was being read. Restore it, and try again.")
    return sizes


def _bisect(
    rows: Rows, part: range, start: int, wanted: Indices, encoder: Encoder
) -> Iterator[tuple[int, int]]:
    """Yield each wanted token's position with its row's. That `part` begins at token `start`."""
    if len(part) == 1 or not len(wanted):
        yield from ((position, part[0]) for position in wanted.tolist())
    elif len(wanted) >= _MANY_WANTED:
        ends = start + np.cumsum([_count_tokens(encoder, rows.take([row])) for row in part])
        found = part.start + np.searchsorted(ends, wanted, side="right")
        yield from zip(wanted.tolist(), found.tolist(), strict=True)
    else:
        left, right = part[: len(part) // 2], part[len(part) // 2 :]
        middle = start + _count_tokens(encoder, rows.take(left))
        yield from _bisect(rows, left, start, wanted[wanted < middle], encoder)
        yield from _bisect(rows, right, middle, wanted[wanted >= middle], encoder)


def _count_tokens(encoder: Encoder, rows: Rows) -> int:
    encoded = encoder(rows)
    if isinstance(encoded, WholeRows):  # Cutting them leaves some tokens out.
        encoded = encoded.blocks()
    columns = (column for example in encoded.examples for column in example.items())
    return sum(len(values) for name, values in columns if name.endswith("input_ids"))
