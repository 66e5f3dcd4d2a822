"""Check every trial before any trains, and find out whether their scores can be compared."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from isotrain.commands.run_keeper import has_progress
from isotrain.commands.train import prepared
from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.options import flag
from isotrain.config.recipe import Losses
from isotrain.config.sweeping import Trial, describe
from isotrain.data.tokens import Tokens
from isotrain.errors import InputError
from isotrain.events import Activity, Listener
from isotrain.runs.record import RunRecord, read_record
from isotrain.runs.resume import check_resume
from isotrain.runs.storage import Folder
from isotrain.workers.launchers import open_launcher
from isotrain.workloads.text.preparation import TextPreparation
from isotrain.workloads.text.workload import metrics_of

_SCALED_LIKE_THE_LOSS = ("loss", "perplexity", "reward_margin")
_OTHER_ROWS = "they are scored on different held-out rows"
_OTHER_BATCHES = "the coupled loss depends on the number of rows in a step"


@dataclass(frozen=True)
class PlannedTrial:
    trial: Trial
    folder: Folder
    record: RunRecord
    """The record that the run would start with."""


@dataclass(frozen=True)
class Plan:
    trials: list[PlannedTrial]
    metric: str
    higher_is_better: bool
    warnings: list[str]


def make_plan(trials: Sequence[Trial], emit: Listener, stop: threading.Event) -> Plan:
    """This reads the data as `train` does, so the trials find their tokens in the cache."""
    planned, higher, launcher = [], False, open_launcher(trials[0].options)
    conditions: dict[str, set[object]] = {}
    for number, trial in enumerate(trials, 1):
        emit(Activity(f"Checking trial {number} of {len(trials)}"))
        options = trial.options
        try:
            with prepared(options, launcher, emit, stop) as (supervisor, record):
                folder, preparation = supervisor.folder, supervisor.preparation
            _check_earlier_run(folder, record)
        except InputError as error:
            raise InputError(f"In the trial with {describe(trial.settings)}: {error}") from None
        planned.append(PlannedTrial(trial, folder, record))
        _check_same_goal(planned[0].record, record)
        metric = record.recipe.best_metric or "loss"
        if isinstance(preparation, TextPreparation):
            higher = metrics_of(preparation.inputs.task, preparation.data.held_out)[metric]
            for warning, value in _conditions(preparation, record, metric):
                conditions.setdefault(warning, set()).add(value)
        else:
            higher = bool(getattr(options, "higher_is_better", False))
            if getattr(options, "coupled_loss", None):
                conditions.setdefault(_OTHER_BATCHES, set()).add(record.recipe.global_batch_size)
    differing = [warning for warning, values in conditions.items() if len(values) > 1]
    if _OTHER_ROWS in differing:  # Other rows make other tokens too, which needs no second warning.
        remedy = ". To score them on the same rows, give --eval-data in place of --eval-fraction"
        differing = [_OTHER_ROWS + remedy * bool(getattr(options, "eval_fraction", None))]
    warnings = [f"The trials' scores can't be compared fairly: {each}." for each in differing]
    return Plan(planned, f"eval_{metric}", higher, warnings)


def check_options(options: TrainOptions | CustomOptions) -> None:
    """What a sweep needs beyond a run, and can be told without reading any data."""
    if options.eval_data is None and not (isinstance(options, TrainOptions) and options.evaluates):
        raise InputError(
            "A sweep ranks its trials on held-out rows. Add --eval-data, or --eval-fraction 0.1."
        )
    fewest, most = options.worker_range
    if fewest < most:
        raise InputError(
            f"A sweep's trials share the cluster, so none is elastic. Give the workers of one "
            f"trial, such as --workers {fewest}."
        )


def _check_same_goal(first: RunRecord, other: RunRecord) -> None:
    """The task may be inferred from a tried model, and the metric inherited by a tried branch."""
    for name in ("task", "best_metric"):
        values = [getattr(record.recipe, name) or "loss" for record in (first, other)]
        if values[0] != values[1]:
            raise InputError(
                f"Some trials would be scored on {values[0]} and some on {values[1]}, which can't "
                f"be compared. Choose one with {flag(name)}."
            )


def _check_earlier_run(folder: Folder, wanted: RunRecord) -> None:
    """A finished trial is skipped, so it must not stand in for one with other settings."""
    if (previous := read_record(folder)) and has_progress(folder, previous):
        check_resume(previous.differences(wanted), folder, "choose another --output-dir")


def _conditions(
    preparation: TextPreparation, record: RunRecord, metric: str
) -> Iterator[tuple[str, object]]:
    """Each thing that a score depends on besides the model, with the warning for a difference."""
    task, held_out = preparation.inputs.task, preparation.data.held_out.values()
    yield _OTHER_ROWS, tuple(map(_rows_of, held_out))
    yield "they read different columns", frozenset(task.settings.columns.items())
    if not metric.endswith(_SCALED_LIKE_THE_LOSS):
        return
    others = [name for name in task.higher_is_better if not name.endswith(_SCALED_LIKE_THE_LOSS)]
    remedy = (
        f"Rank by another metric, such as --best-metric {others[0]}"
        if others
        else "Compare the models' answers instead"
    )
    by_row = all(each.summary.weight == len(each) for each in held_out)
    if task.loss_counts_targets or task.needs_reference or not by_row:
        tokens = record.fingerprints["eval_data"]
        yield f"the {metric} is measured over tokens, and theirs differ. {remedy}", tokens
    if task.needs_reference:
        start = record.fingerprints["model"]
        yield f"the {metric} is measured against different starting models. {remedy}", start
    for name in Losses.model_fields:
        yield f"{name} changes what the {metric} means. {remedy}", getattr(record.recipe, name)


def _rows_of(tokens: Tokens) -> object:
    """The held-out rows, whichever tokenizer has encoded them. A corpus has only its tokens."""
    if not len(tokens.input_hashes):
        return tokens.summary.content_hash
    return hashlib.sha256(tokens.input_hashes.data).hexdigest(), tokens.summary.rows_used
