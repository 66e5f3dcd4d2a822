"""Open the data, set up the task, and tokenise the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, compress

from isotrain.config.commands import TrainOptions
from isotrain.data.cache import Encoded, Tally, TokenCache, cached
from isotrain.data.copies import copied, input_hashes
from isotrain.data.holdout import split
from isotrain.data.table import Rows, Table
from isotrain.data.views import BATCH_ROWS, Roles
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.models.source import Source, fetch
from isotrain.workers.base import Launcher
from isotrain.workloads.text.accounting import name_unused, refuse_meaningful
from isotrain.workloads.text.plain_text import training_purpose
from isotrain.workloads.text.rows import open_training_rows
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import task_for_training
from isotrain.workloads.text.tasks.guessing import ColumnGuesser, describe


@dataclass(frozen=True)
class TrainingInputs:
    task: Task
    model: Source
    train_table: Table
    eval_table: Table | None
    calibration_table: Table | None = None


def open_inputs(
    options: TrainOptions, emit: Listener, find: Callable[..., Source] = fetch
) -> TrainingInputs:
    """Open the data before the model, so that a typo is reported before a long download."""
    named = options.named_columns()
    emit(Activity("Reading the data"))
    data, held_out = open_training_rows(options, training_purpose(options, find), emit)
    guesser = ColumnGuesser(data.usable, named)

    emit(Activity(f"Fetching {options.model}"))
    model = find(
        options.model, options.revision, weights=not options.from_scratch, option="--model"
    )
    tokenizer = model
    if options.tokenizer:
        tokenizer = find(options.tokenizer, weights=False, option="--tokenizer")
    task = task_for_training(options, model, tokenizer, guesser)
    emit(Notice(f"Task: {task.name}, with {describe(task.settings.columns)}."))

    columns = task.settings.columns
    refuse_meaningful(guesser, columns, options)
    unused = name_unused(data, columns, emit)

    train_table: Table = Roles(guesser.table, columns)
    eval_table: Table | None = None
    scan_before_split = cache(partial(task.scan_data, train_table, options))
    if held_out is not None:
        eval_table = roles = with_roles(task, ColumnGuesser(held_out.usable, named, columns), emit)
        name_unused(held_out, roles.sources, emit, known=unused)
    elif options.eval_fraction:
        if task.scans_before_split:
            scan_before_split()
        train_table, eval_table, notices = split(
            train_table, options.eval_fraction, options.seed, task.strata, cut_texts=task.cuts_texts
        )
        for notice in notices:
            emit(Notice(notice))
    calibration_table = None
    if fraction := task.calibration_fraction(train_table, options):
        scan_before_split()
        train_table, calibration_table, _ = split(train_table, fraction, options.seed, task.strata)
    for notice in task.scan_data(train_table, options):
        emit(Notice(notice))
    return TrainingInputs(task, model, train_table, eval_table, calibration_table)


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
    if inputs.eval_table is None:
        return train_cache, None
    eval_cache = encode(inputs.eval_table, training=False)
    if (shared := copied(eval_cache.input_hashes, train_cache.input_hashes)).any():
        places = chain.from_iterable(rows.places for rows in inputs.eval_table.batches(BATCH_ROWS))
        overlap, first = Tally(), next(compress(places, shared))
        what = "with the same input as a training row, which can make the scores too good"
        overlap.add(what, first, int(shared.sum()))
        emit(Notice(f"Evaluation data: {overlap.sentences()[0]}"))
    if options.eval_fraction and inputs.task.cuts_texts:
        held, kept = eval_cache.summary.tokens, train_cache.summary.tokens
        if (share := held / (held + kept)) > 2 * options.eval_fraction:
            emit(Notice(f"Whole texts are held out, and they have {share:.0%} of all tokens."))
    return train_cache, eval_cache


def tokenize(
    task: Task,
    table: Table,
    launcher: Launcher,
    emit: Listener,
    *,
    training: bool,
    decimal: str | None,
    title: str | None = None,
) -> TokenCache:
    hashes: list[Encoded] = []

    def batches() -> Iterator[Rows]:
        for rows in table.batches(table.most_rows or BATCH_ROWS):
            hashes.append(Encoded(input_hashes=input_hashes(rows)))
            yield rows

    def encode() -> Iterator[Encoded]:
        encoder = task.encoder(table, training=training, decimal=decimal)
        done = 0
        for encoded in launcher.preprocess(encoder, batches()):
            done += encoded.rows_used
            emit(Activity(f"Tokenising {table.name}", done))
            yield encoded

    key = [table.fingerprint(), task.encoding_key(training=training), decimal]
    tokens = cached(key, task.dtypes, lambda: chain(task.regroup(encode()), hashes), table.name)
    summary, purpose = tokens.summary, "train" if training else "evaluate"
    if not summary.weight:
        reasons = " ".join(summary.tally.sentences()) or "Give more rows, or hold out more."
        raise InputError(f"Nothing in {table.name} is left to {purpose} on. {reasons}")
    if task.reads_text:
        check_vocabulary(task, summary.highest_token)
    title = title or ("Training data" if training else "Evaluation data")
    for sentence in summary.tally.sentences():
        emit(Notice(f"{title}: {sentence}"))
    return tokens


def check_vocabulary(task: Task, highest_token: int) -> None:
    known = getattr(task.config.get_text_config(), "vocab_size", None)
    if known and max(highest_token, task.tokenizer.pad_token_id) >= known:
        raise InputError(
            f"The tokenizer has {len(task.tokenizer):,} tokens and the model only {known:,}. Use "
            "the model's own tokenizer, or give --tokenizer together with --from-scratch."
        )
