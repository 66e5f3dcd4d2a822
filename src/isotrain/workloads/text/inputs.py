"""Open the data, set up the task, and tokenise the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from isotrain.config.commands import TrainOptions
from isotrain.config.reading import Reading
from isotrain.data.cache import Encoded, TokenCache, cached
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.sources import open_table
from isotrain.data.table import Table
from isotrain.data.views import BATCH_ROWS, Roles, split
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.models.source import Source, fetch
from isotrain.workers.base import Launcher
from isotrain.workloads.text.plain_text import training_purpose
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import task_for_training
from isotrain.workloads.text.tasks.guessing import ColumnGuesser, describe


@dataclass(frozen=True)
class TrainingInputs:
    task: Task
    model: Source
    train_table: Table
    eval_table: Table | None


def open_inputs(
    options: TrainOptions, emit: Listener, find: Callable[..., Source] = fetch
) -> TrainingInputs:
    """Open the data before the model, so that a typo is reported before a long download."""
    reading, named = options.only(Reading), options.named_columns()
    emit(Activity("Reading the data"))
    purpose = training_purpose(options, find)
    table = open_table(
        options.train_data,
        reading,
        split=options.train_split,
        expected=list(named.values()),
        purpose=purpose,
    )
    guesser = ColumnGuesser(table, named)
    held_out = None
    if options.eval_data is not None or options.eval_split:
        source = options.train_data if options.eval_data is None else options.eval_data
        wanted = options.eval_split or HELD_OUT
        purpose = replace(purpose, split_option="--eval-split")
        held_out = open_table(
            source, reading, split=wanted, expected=table.columns, purpose=purpose
        )
    for note in table.notes + (held_out.notes if held_out else []):
        emit(Notice(note))

    emit(Activity(f"Fetching {options.model}"))
    model = find(
        options.model, options.revision, weights=not options.from_scratch, option="--model"
    )
    tokenizer = model
    if options.tokenizer:
        tokenizer = find(options.tokenizer, weights=False, option="--tokenizer")
    task = task_for_training(options, model, tokenizer, guesser)
    emit(Notice(f"Task: {task.name}, with {describe(task.settings.columns)}."))

    train_table: Table = Roles(table, task.settings.columns)
    eval_table: Table | None = None
    if held_out is not None:
        eval_table = with_roles(task, ColumnGuesser(held_out, named, task.settings.columns), emit)
    elif options.eval_fraction:
        if task.scans_before_split:
            task.scan_data(train_table, options)
        train_table, eval_table = split(
            train_table, options.eval_fraction, options.seed, task.strata
        )
    for notice in task.scan_data(train_table, options):
        emit(Notice(notice))
    return TrainingInputs(task, model, train_table, eval_table)


def with_roles(
    task: Task, guesser: ColumnGuesser, emit: Listener, *, labelled: bool = True
) -> Roles:
    """Find the task's columns in a table, and tell the user if they differ from training's."""
    columns = task.choose_columns(guesser, labelled=labelled)
    guesser.refuse_unused(task.name, columns)
    obvious = len(guesser.table.columns) == 1 or columns.items() <= task.settings.columns.items()
    if not obvious:
        emit(Notice(f"{guesser.table.name}: {describe(columns)}."))
    return Roles(guesser.table, columns)


def tokenize_all(
    inputs: TrainingInputs, launcher: Launcher, options: TrainOptions, emit: Listener
) -> tuple[TokenCache, TokenCache | None]:
    encode = partial(tokenize, inputs.task, launcher=launcher, emit=emit, decimal=options.decimal)
    train_cache = encode(inputs.train_table, training=True)
    return train_cache, encode(inputs.eval_table, training=False) if inputs.eval_table else None


def tokenize(
    task: Task,
    table: Table,
    launcher: Launcher,
    emit: Listener,
    *,
    training: bool,
    decimal: str | None,
) -> TokenCache:
    def encode() -> Iterator[Encoded]:
        encoder = task.encoder(table, training=training, decimal=decimal)
        done = 0
        for encoded in launcher.preprocess(encoder, table.batches(BATCH_ROWS)):
            done += encoded.rows_used
            emit(Activity(f"Tokenising {table.name}", done))
            yield encoded

    key = [table.fingerprint(), task.encoding_key(training=training), decimal]
    cache = cached(key, task.dtypes, lambda: task.regroup(encode()))
    summary, purpose = cache.summary, "train" if training else "evaluate"
    if not summary.weight:
        reasons = " ".join(summary.tally.sentences()) or "Give more rows, or hold out more."
        raise InputError(f"Nothing in {table.name} is left to {purpose} on. {reasons}")
    check_vocabulary(task, summary.highest_token)
    for sentence in summary.tally.sentences():
        emit(Notice(f"{'Training' if training else 'Evaluation'} data: {sentence}"))
    return cache


def check_vocabulary(task: Task, highest_token: int) -> None:
    known = getattr(task.config.get_text_config(), "vocab_size", None)
    if known and max(highest_token, task.tokenizer.pad_token_id) >= known:
        raise InputError(
            f"The tokenizer has {len(task.tokenizer):,} tokens and the model only {known:,}. Use "
            "the model's own tokenizer, or give --tokenizer together with --from-scratch."
        )
