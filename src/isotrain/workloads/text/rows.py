"""Open the rows that a command's options select, and say which they are."""

import os
from dataclasses import replace
from functools import partial

from isotrain.config.commands import InferenceOptions, TrainOptions
from isotrain.config.reading import Reading
from isotrain.corpus.finding import is_corpus
from isotrain.data.columns import find_column
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.selection import Selection, select
from isotrain.data.split_column import kind_of
from isotrain.data.spool import Spool
from isotrain.data.table import Table
from isotrain.events import Listener, Notice
from isotrain.workloads.text.accounting import check_ignored
from isotrain.workloads.text.tasks.guessing import LABEL_NAMES, ColumnGuesser

Spools = dict[tuple[str, str], Spool]
"""The bytes that have been fetched from each of `all_sources`."""


def all_sources(options: TrainOptions) -> dict[tuple[str, str], object]:
    """Each source, under "train" or "eval" and its name."""
    kinds = {"train": options.training_sources, "eval": options.evaluation_sources}
    return {(kind, name): source for kind, each in kinds.items() for name, source in each.items()}


def open_training_rows(
    options: TrainOptions, purpose: Purpose, emit: Listener, spools: Spools | None = None
) -> tuple[dict[str, Selection], dict[str, Selection]]:
    """Open the training and the evaluation sources, by name. Corpora have no rows to open."""
    reading, named = options.only(Reading), options.named_columns()
    taken = partial(_not_splits, options=options, purpose=purpose)
    train: dict[str, Selection] = {}
    held_out: dict[str, Selection] = {}
    notes, expected = [], [*named.values()]
    spools, by_place = {} if spools is None else spools, dict[object, Spool]()
    for label, source in all_sources(options).items():
        place = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        spools.setdefault(label, by_place.setdefault(place, Spool()))
    for name, source in options.training_sources.items():
        if not is_corpus(source):
            train[name] = data = select(
                source,
                reading,
                options.train_split,
                replace(purpose, spool=spools["train", name]),
                expected=expected,
                taken=taken,
            )
            notes += data.notes + _split_advice(data, options)
    expected = next((data.whole.columns for data in train.values()), expected)
    for name, source in options.evaluation_sources.items():
        if not is_corpus(source):
            held_out[name] = data = select(
                source,
                reading,
                options.eval_split or HELD_OUT,
                replace(
                    purpose, split_option="--eval-split", spool=spools["eval", name], one_pass=False
                ),
                expected=expected,
                taken=taken,
                opened=train[name] if options.eval_data is None else None,
            )
            notes += data.notes
    if tables := [data.whole for data in (*train.values(), *held_out.values())]:
        check_ignored(reading, named, *tables)
    for note in dict.fromkeys(notes):
        emit(Notice(note))
    return train, held_out


def open_inference_rows(
    source: object,
    options: InferenceOptions,
    trained_on: dict[str, str],
    purpose: Purpose,
    emit: Listener,
) -> Selection:
    reading, named = options.only(Reading), options.named_columns()
    expected = list((trained_on | named).values())
    data = select(
        source,
        reading,
        options.split or HELD_OUT,
        replace(purpose, spool=Spool()),
        expected=expected,
        taken=lambda _: [*expected, *LABEL_NAMES],
    )
    check_ignored(reading, named, data.whole)
    for note in data.notes:
        emit(Notice(note))
    return data


def _not_splits(table: Table, options: TrainOptions, purpose: Purpose) -> list[str]:
    """The columns that the user named, and those that may be the label."""
    named = options.named_columns()
    taken = [*named.values(), *LABEL_NAMES]
    valid = find_column(table, "is_valid")
    answer_roles = {"prompt", "completion", "chosen"}
    has_answers = options.task in ("sft", "dpo") or named.keys() & answer_roles
    if valid and not has_answers and purpose.needs_labels():
        # With nothing else to learn, `is_valid` is a verdict on the text.
        guesser = ColumnGuesser(table, named)
        if guesser.find("label", LABEL_NAMES, "category") == valid and not guesser.of_kind("list"):
            taken.append(valid)
    return taken


def _split_advice(data: Selection, options: TrainOptions) -> list[str]:
    """Say how to use the rows that a split column left out, unless the options already do."""
    column = data.split_column
    if column is None or data.rows is data.whole or options.train_split or options.eval_split:
        return []
    advice = "To train on every row, give --train-split all."
    if not options.evaluates:
        kind = kind_of(column.matching(HELD_OUT)[0])
        advice = f"To evaluate on the {kind} rows, give --eval-split {kind}. {advice}"
    return [advice]
