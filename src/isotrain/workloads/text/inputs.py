"""Open the data, and set up the task for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

from isotrain.config.commands import TrainOptions
from isotrain.corpus.blocks import Blocks
from isotrain.data.holdout import split
from isotrain.data.joined import chained
from isotrain.data.selection import Selection
from isotrain.data.spool import Spool
from isotrain.data.table import Table
from isotrain.data.views import Roles
from isotrain.events import Activity, Listener, Notice
from isotrain.models.source import Source, fetch
from isotrain.workloads.text import corpora
from isotrain.workloads.text.accounting import name_unused, refuse_meaningful
from isotrain.workloads.text.plain_text import training_purpose
from isotrain.workloads.text.rows import Spools, open_training_rows
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import task_for_training
from isotrain.workloads.text.tasks.guessing import ColumnGuesser, describe

Sources = dict[str, Table | Blocks]
"""Rows that are still to be tokenised, or a corpus, by the name of the source."""


@dataclass(frozen=True)
class TrainingInputs:
    task: Task
    model: Source
    train: Sources
    held_out: Sources
    calibration_table: Table | None = None
    read_last: dict[str, Spool] = field(default_factory=dict)
    """The training sources whose files nothing reads after they are tokenised."""


def open_inputs(
    options: TrainOptions,
    emit: Listener,
    find: Callable[..., Source] = fetch,
    spools: Spools | None = None,
) -> TrainingInputs:
    """Open the data before the model, so that a typo is reported before a long download.

    With `spools`, large files are opened by their heads, which takes a `DataReader` to manage.
    """
    named = options.named_columns()
    emit(Activity("Reading the data"))
    one_pass = spools is not None and not options.eval_fraction
    purpose = replace(training_purpose(options, find), one_pass=one_pass)
    data, held_out_data = open_training_rows(options, purpose, emit, spools)
    read_last = {
        name: spools["train", name]
        for name, selection in data.items()
        if spools and one_pass and not (selection.split_column and options.evaluates)
    }
    train_corpora = _others(options.training_sources, data)
    eval_corpora = _others(options.evaluation_sources, held_out_data)
    if train_corpora or eval_corpora:
        options = options.model_copy(update={"task": corpora.task_name(options.task)})
    guessers = [ColumnGuesser(each.usable, named) for each in data.values()]
    guesser = guessers[0] if guessers else ColumnGuesser(corpora.stand_in(named), named)

    emit(Activity(f"Fetching {options.model}"))
    model, tokenizer = find_model(options, find)
    task = task_for_training(options, model, tokenizer, guesser)
    columns = task.settings.columns
    emit(Notice(f"Task: {task.name}{f', with {describe(columns)}' * bool(data)}."))

    train: Sources = {}
    unused: list[str] = []
    for (name, selection), its in zip(data.items(), guessers, strict=True):
        if its is guesser:
            roles = Roles(guesser.table, columns)
        else:
            roles = with_roles(task, its := ColumnGuesser(selection.usable, named, columns), emit)
        refuse_meaningful(its, roles.sources, options)
        unused += name_unused(selection, roles.sources, emit)
        train[name] = roles
    held_out: Sources = {}
    for name, selection in held_out_data.items():
        roles = with_roles(task, ColumnGuesser(selection.usable, named, columns), emit)
        name_unused(selection, roles.sources, emit, known=unused)
        held_out[name] = roles
    blocks = corpora.open_blocks(train_corpora, eval_corpora, task, model, options, emit)
    train = {name: (train | blocks[0])[name] for name in options.training_sources}
    held_out = {name: (held_out | blocks[1])[name] for name in options.evaluation_sources}
    inputs = TrainingInputs(task, model, train, held_out, read_last=read_last)
    return _held_out_and_scanned(inputs, options, emit)


def find_model(options: TrainOptions, find: Callable[..., Source]) -> tuple[Source, Source]:
    """Return the model's folder and the tokenizer's."""
    model = find(
        options.model, options.revision, weights=not options.from_scratch, option="--model"
    )
    if not options.tokenizer:
        return model, model
    return model, find(options.tokenizer, weights=False, option="--tokenizer")


def _others(sources: Mapping[str, object], opened: Mapping[str, Selection]) -> dict[str, object]:
    return {name: source for name, source in sources.items() if name not in opened}


def _held_out_and_scanned(
    inputs: TrainingInputs, options: TrainOptions, emit: Listener
) -> TrainingInputs:
    """Take each source's share of held-out rows, and let the task see the rest."""
    task, train, held_out = inputs.task, inputs.train.copy(), inputs.held_out.copy()

    def tables() -> dict[str, Table]:
        return {name: rows for name, rows in train.items() if isinstance(rows, Table)}

    def all_rows() -> Table:
        return chained([*tables().values()] or [corpora.stand_in({})])

    scan_before_split = cache(partial(task.scan_data, all_rows(), options))
    if fraction := options.eval_fraction:
        if task.scans_before_split:
            scan_before_split()
        for name, rows in inputs.train.items():
            if isinstance(rows, Blocks):
                train[name], held_out[name] = rows.split(fraction)
                continue
            cuts_texts = task.cuts_texts and "text" in rows.columns
            train[name], held_out[name], notices = split(
                rows, fraction, options.seed, task.strata, cut_texts=cuts_texts
            )
            for notice in notices:
                emit(Notice(notice))
    calibration = []
    if fraction := task.calibration_fraction(all_rows(), options):
        scan_before_split()
        for name, table in tables().items():
            train[name], part, _ = split(table, fraction, options.seed, task.strata)
            calibration.append(part)
    for notice in task.scan_data(all_rows(), options):
        emit(Notice(notice))
    if options.unseen_labels == "wrong":
        task.admit_unseen_labels(rows for rows in held_out.values() if isinstance(rows, Table))
    calibration_table = chained(calibration) if calibration else None
    return replace(inputs, train=train, held_out=held_out, calibration_table=calibration_table)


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
