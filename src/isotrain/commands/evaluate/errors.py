"""--errors: write the rows that the model got wrong, worst first, and show some in the report."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from fsspec.utils import glob_translate

from isotrain.commands.evaluate.generating import Written
from isotrain.commands.evaluate.held_out import TrainedRun
from isotrain.commands.evaluate.listing import Listing, list_blocks, list_rows
from isotrain.commands.evaluate.sources import ScoredSource
from isotrain.config.commands import EvaluateOptions
from isotrain.credentials import public, redact
from isotrain.data.joined import joined
from isotrain.data.writers import check_destination, open_writer, unused_names
from isotrain.data.writers.text import to_bytes, to_cell
from isotrain.engine.evaluation import Evaluation
from isotrain.engine.order import Indices
from isotrain.errors import InputError, IsotrainError, counted
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.command import places_of
from isotrain.runs.error_rows import ErrorRows
from isotrain.runs.metrics import METRICS
from isotrain.runs.report import REPORT, write_report
from isotrain.runs.storage import Folder
from isotrain.system.scratch import scratch_folder
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.mistakes import Mistakes, Scored

_ROWS_AT_ONCE = 256
_ROWS_IN_REPORT = 20
_EXCERPT_CHARACTERS = 300


def refuse_as_destination(errors: str, options: EvaluateOptions, run: TrainedRun | None) -> None:
    """The file must not replace any of the data, nor be read as a part of it from then on."""
    check_destination(errors)
    inputs = [options.data, options.train_data, *(options.mix or ())]
    if run is not None:
        inputs += [place for _, place in places_of(run.data_options())]
        inputs.append((run.folder / METRICS).url)
    for place in _locations(inputs) if errors != "-" else ():
        if _covers(place, errors):
            raise InputError(
                f"--errors {errors} would replace {place} or become a part of it. Name another "
                "file, outside the data."
            )


def _locations(sources: Sequence[object]) -> Iterator[str]:
    for source in sources:
        if isinstance(source, str | os.PathLike):
            yield os.fsdecode(source)
        elif isinstance(source, list | tuple):  # Plain strings in a list are rows.
            yield from (os.fsdecode(each) for each in source if isinstance(each, os.PathLike))


def _covers(place: str, file: str) -> bool:
    with suppress(OSError, ValueError):
        if Path(place).expanduser().samefile(Path(file).expanduser()):
            return True
    place, file = (
        name.rstrip("/") if "://" in name else Folder.at(name).url
        for name in (public(each).removeprefix("file://") for each in (place, file))
    )
    with suppress(ValueError):  # Reading the data reports a pattern that isn't valid.
        if re.match(glob_translate(place), file):
            return True
    return f"{file}/".startswith(f"{place}/")


def write_errors(
    options: EvaluateOptions,
    task: Task,
    sources: list[ScoredSource],
    evaluation: Evaluation,
    written: Written | None,
    run: TrainedRun | None,
    emit: Listener,
) -> None:
    assert options.errors is not None
    emit(Activity("Listing the errors"))
    scored = _scored(task, sources, evaluation)
    mistakes = written.mistakes(scored) if written else task.mistakes(scored)
    with scratch_folder() as scratch:
        if task.joins_texts:
            listing = list_blocks(task, sources, mistakes)
        else:
            listing = list_rows(sources, mistakes, scratch)
        types = {"place": pa.string()} | listing.added_types
        names = unused_names([*types], listing.columns, emit)
        with open_writer(options.errors, listing, {names[n]: types[n] for n in types}) as writer:
            for rows, added in listing.described(_ROWS_AT_ONCE):
                writer.write(rows.columns | {names[name]: added[name] for name in types})
        for note in writer.notes():
            emit(Notice(note))
        what = _what_is_listed(mistakes, scored, "block" if task.joins_texts else "row")
        destination = "stdout" if options.errors == "-" else options.errors
        emit(Notice(f"Wrote {what} to {destination}{', worst first' * (len(mistakes.rows) > 1)}."))
        if run is not None:
            data = " and ".join(source.rows.name for source in sources)
            held_out = " (the run's held-out rows)" * (
                options.data is None and "held-out" not in data
            )
            _add_to_report(run, f"From {data}{held_out}: {what}.", listing, emit)


def _scored(task: Task, sources: list[ScoredSource], evaluation: Evaluation) -> Scored:
    tokens, examples = joined([source.tokens for source in sources]), evaluation.rows
    rows: Indices = examples  # For running text, a block stands in for a row.
    if not task.joins_texts:
        starts = np.cumsum([0, *(source.row_count for source in sources)])
        numbers = (start + each.row_numbers for start, each in zip(starts, sources, strict=False))
        rows = np.concatenate([*numbers])[examples]
    targets = tokens.target_counts(examples)
    if task.loss_counts_targets:
        read = (tokens.read(examples[n : n + 1])[0] for n in range(len(examples)))
        targets = np.array([1.0 if (n := task.count_targets(e)) is None else n for e in read])
    given = evaluation.row_losses
    sums = np.bincount(
        rows, np.full(len(rows), np.nan) if given is None else given.double().numpy()
    )
    counts = np.bincount(rows, targets)
    return Scored(evaluation, rows, sums / np.where(counts > 0, counts, np.nan))


def _what_is_listed(mistakes: Mistakes, scored: Scored, unit: str) -> str:
    if mistakes.ranks_all:
        return f"all {counted(len(mistakes.rows), unit)}"
    among = mistakes.among or counted(len(np.unique(scored.rows)), "row")
    return f"{counted(len(mistakes.rows), 'error')} in {among}"


def _add_to_report(run: TrainedRun, summary: str, listing: Listing, emit: Listener) -> None:
    first = [*islice(listing.highlights(), _ROWS_IN_REPORT)]
    columns = [*dict.fromkeys(key for row in first for key in row)]
    found = ErrorRows(
        fingerprint=run.record.fingerprint,
        step=run.step,
        summary=_excerpt(summary, 1000),
        columns=[_excerpt(name) for _, name in columns],
        rows=[[_excerpt(row.get(key)) for key in columns] for row in first],
    )
    try:
        found.save(run.folder)
        write_report([run.folder], run.folder / REPORT)
    except IsotrainError as error:
        emit(Notice(f"The errors were not added to the run's report. {error}"))
    else:
        if first:
            emit(Notice(f"The first of them are in {run.folder / REPORT}."))


def _excerpt(cell: Any, most: int = _EXCERPT_CHARACTERS) -> str:
    text = f"{cell:.4g}" if isinstance(cell, float) else to_cell(cell)
    # Credentials are masked before the cut, which could leave a part of one unrecognised.
    text = to_bytes(redact(" ".join(text[: 10 * most].split()))).decode()
    text = text if len(text) <= most else text[: most - 1] + "…"
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)
