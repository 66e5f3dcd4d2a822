"""List a replayed step's rows, each with its loss and its place in the user's data."""

import math

from isotrain.commands.replay.worker import Replayed
from isotrain.credentials import redact
from isotrain.events import Listener
from isotrain.results import ReplayedRow
from isotrain.workers.base import Launcher
from isotrain.workloads.text.origins import find_places
from isotrain.workloads.text.preparation import TextPreparation

_EXCERPT_CHARACTERS = 100


def list_rows(
    replayed: Replayed,
    preparation: TextPreparation,
    decimal: str | None,
    launcher: Launcher,
    emit: Listener,
) -> list[ReplayedRow]:
    """The largest part of the loss comes first, and before it any that is not a number."""
    task, table = preparation.inputs.task, preparation.inputs.train_table
    cache, examples = preparation.train_cache, replayed.examples
    encoder = task.encoder(table, training=True, decimal=decimal)
    places = find_places(examples, cache, table, encoder, launcher, emit)
    targets, lengths = (
        cache.target_counts(examples).tolist(),
        task.lengths(cache, examples).tolist(),
    )
    losses, all_targets = {} if task.loss_counts_targets else replayed.row_losses, sum(targets)
    rows = []
    for position, example in enumerate(cache.read(examples)):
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


def excerpt(example: str) -> str:
    """One short line of printable text, with the example's start and that of its first target."""
    text, half = " ".join(example.split()), _EXCERPT_CHARACTERS // 2
    if len(text) > _EXCERPT_CHARACTERS and (target := text.find("⟦")) > half:
        text = f"{text[: max(half, _EXCERPT_CHARACTERS - 1 - len(text[target:]))]}…{text[target:]}"
    if len(text) > _EXCERPT_CHARACTERS:
        text = text[: _EXCERPT_CHARACTERS - 1] + "…"
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
