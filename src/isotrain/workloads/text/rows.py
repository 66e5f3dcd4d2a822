"""Open the rows that a command's options select, and say which they are."""

from dataclasses import replace
from functools import partial

from isotrain.config.commands import InferenceOptions, TrainOptions
from isotrain.config.reading import Reading
from isotrain.data.columns import find_column
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.selection import Selection, select
from isotrain.data.split_column import kind_of
from isotrain.data.table import Table
from isotrain.events import Listener, Notice
from isotrain.workloads.text.accounting import check_ignored
from isotrain.workloads.text.tasks.guessing import LABEL_NAMES, ColumnGuesser


def open_training_rows(
    options: TrainOptions, purpose: Purpose, emit: Listener
) -> tuple[Selection, Selection | None]:
    """Return the training rows, and the evaluation rows unless they are a fraction of those."""
    reading, named = options.only(Reading), options.named_columns()
    taken = partial(_not_splits, options=options, purpose=purpose)
    data = select(
        options.train_data,
        reading,
        options.train_split,
        purpose,
        expected=[*named.values()],
        taken=taken,
    )
    notes, held_out = data.notes + _split_advice(data, options), None
    if options.eval_data is not None or options.eval_split:
        held_out = select(
            options.train_data if options.eval_data is None else options.eval_data,
            reading,
            options.eval_split or HELD_OUT,
            replace(purpose, split_option="--eval-split"),
            expected=data.whole.columns,
            taken=taken,
            opened=data if options.eval_data is None else None,
        )
        notes += held_out.notes
    check_ignored(reading, named, data.whole, *([held_out.whole] if held_out else []))
    for note in dict.fromkeys(notes):
        emit(Notice(note))
    return data, held_out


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
        purpose,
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
