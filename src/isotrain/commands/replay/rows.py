"""List a replayed step's rows, each with its loss and its place in the user's data."""

import math

import numpy as np

from isotrain.commands.replay.worker import Replayed
from isotrain.corpus.blocks import Blocks
from isotrain.credentials import redact
from isotrain.data.joined import joined
from isotrain.data.table import Table
from isotrain.engine.order import Indices
from isotrain.events import Listener
from isotrain.results import ReplayedRow
from isotrain.workers.base import Launcher
from isotrain.workloads.text.origins import corpus_places, find_places
from isotrain.workloads.text.preparation import TextPreparation
from isotrain.workloads.text.tokenized import stored

_EXCERPT_CHARACTERS = 100


def list_rows(
    replayed: Replayed,
    preparation: TextPreparation,
    decimal: str | None,
    launcher: Launcher,
    emit: Listener,
) -> list[ReplayedRow]:
    """The largest part of the loss comes first, and before it any that is not a number."""
    task, examples = preparation.inputs.task, replayed.examples
    cache = joined([*preparation.data.train.values()])
    places = _places(examples, preparation, decimal, launcher, emit)
    read, lengths = cache.read(examples), task.lengths(cache, examples).tolist()
    counts = [task.count_targets(example) for example in read]
    targets = [count or 0.0 for count in counts]
    losses, all_targets = {} if None in counts else replayed.row_losses, sum(targets)
    rows = []
    for position, example in enumerate(read):
        (first, last), loss = places[position], losses.get(position)
        row = ReplayedRow(
            place=redact(first),
            last_place=None if last == first else redact(last),
            example=int(examples[position]),
            loss=loss and loss / all_targets,
            loss_per_target=loss and loss / targets[position],
            tokens=lengths[position],
            excerpt=excerpt(task.describe_example(example)),
        )
        rows.append(row)
    return sorted(rows, key=lambda row: (not math.isnan(row.loss or 0), -(row.loss or 0)))


def _places(
    examples: Indices,
    preparation: TextPreparation,
    decimal: str | None,
    launcher: Launcher,
    emit: Listener,
) -> dict[int, tuple[str, str]]:
    """The places of each example's first and last row, by its position in `examples`."""
    task, start = preparation.inputs.task, 0
    places: dict[int, tuple[str, str]] = {}
    for name, table in preparation.inputs.train.items():
        cache = stored(preparation.data.train[name])
        positions = np.flatnonzero((start <= examples) & (examples < start + len(cache)))
        own, start = examples[positions] - start, start + len(cache)
        if isinstance(cache, Blocks):
            found = corpus_places(own, cache)
        elif len(own) and isinstance(table, Table):
            encoder = task.encoder(table, training=True, decimal=decimal)
            found = find_places(own, cache, table, encoder, launcher, emit)
        else:
            continue
        places.update(zip(positions.tolist(), found, strict=True))
    return places


def excerpt(example: str) -> str:
    """One short line of printable text, with the example's start and that of its first target."""
    text, half = " ".join(example.split()), _EXCERPT_CHARACTERS // 2
    if len(text) > _EXCERPT_CHARACTERS and (target := text.find("⟦")) > half:
        text = f"{text[: max(half, _EXCERPT_CHARACTERS - 1 - len(text[target:]))]}…{text[target:]}"
    if len(text) > _EXCERPT_CHARACTERS:
        text = text[: _EXCERPT_CHARACTERS - 1] + "…"
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
