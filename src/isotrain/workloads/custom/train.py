"""The driver's half of training a user's own model."""

import json
import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from isotrain.commands.run_keeper import has_progress
from isotrain.commands.supervising import Interrupts, Supervisor
from isotrain.config.commands import Bookkeeping
from isotrain.config.layout import Layout
from isotrain.config.own_code import CustomOptions
from isotrain.data.indexed import is_map_style, is_ray_data
from isotrain.engine.order import Indices
from isotrain.engine.seeds import generators_restored
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.results import TrainResult
from isotrain.runs.record import OWN_MODEL, RunRecord, read_output_folder
from isotrain.runs.storage import Folder
from isotrain.strategies import strategy_class
from isotrain.system import library_logs
from isotrain.system.failures import error_context
from isotrain.workers.copying import stored_for_workers
from isotrain.workers.launchers import open_launcher
from isotrain.workers.launchers.base import Launcher
from isotrain.workloads.custom.dataset import SeededRows
from isotrain.workloads.custom.fingerprints import code_hash
from isotrain.workloads.custom.model import survey
from isotrain.workloads.custom.record import make_record
from isotrain.workloads.custom.workload import CustomWorkload, Source

_CODE = "code.json"
_FUNCTIONS = ("model", "loss", "collate", "metrics")


def train(options: CustomOptions, emit: Listener) -> TrainResult:
    if options.output_dir is None:
        raise InputError("output_dir is required: name a new folder for the run.")
    folder = Folder.at(options.output_dir)
    previous = read_output_folder(folder)
    if previous is not None and not has_progress(folder, previous):
        previous = None
    if previous is not None and previous.recipe["task"] != OWN_MODEL:
        raise InputError(
            f"{folder} holds a run of a Hugging Face model. Choose another output_dir."
        )
    launcher = open_launcher(options, restartable=options.max_failures > 0)
    strategy_class(options.strategy)
    interrupts = Interrupts(emit)
    with ExitStack() as cleanup:
        cleanup.enter_context(interrupts.handled())
        cleanup.enter_context(generators_restored())
        log = cleanup.enter_context(library_logs.captured())
        code = {name: code_hash(getattr(options, name)) for name in _FUNCTIONS}
        emit(Activity("Building the model"))
        model = survey(options.model, options.optimizer, options.seed, options.strategy)

        cleanup.enter_context(launcher)
        hardware = launcher.hardware()
        source = partial(_source, options, launcher, cleanup, emit)
        train_rows, training = source("train_data")
        eval_rows, held_out = (None, None) if options.eval_data is None else source("eval_data")
        record = make_record(options, model, (train_rows, eval_rows), hardware, previous, emit)
        if previous is not None:
            _note_changed_code(folder, previous, code, emit)

        def workload() -> CustomWorkload:
            emit(Notice(_describe_plan(record, len(train_rows))))
            return CustomWorkload(
                record,
                options.model,
                model.reused,
                options.loss,
                options.metrics,
                model.template,
                training,
                held_out,
                options.dataloader_workers,
                shards_weights=options.strategy in ("fsdp", "zero3"),
            )

        layout, bookkeeping = options.only(Layout), options.only(Bookkeeping)
        return Supervisor(folder, launcher, layout, bookkeeping, interrupts, log, emit).train(
            record,
            workload,
            begin=partial(folder.write_json, _CODE, code),
            export=partial(model.export, folder),
        )


def _source(
    options: CustomOptions,
    launcher: Launcher,
    cleanup: ExitStack,
    emit: Listener,
    name: str,
) -> tuple[SeededRows, Source]:
    """The rows for the driver, and the same for the workers."""
    emit(Activity(f"Reading {name}"))
    dataset, files = getattr(options, name), None
    is_frame = "pandas" in sys.modules and isinstance(dataset, sys.modules["pandas"].DataFrame)
    if is_frame or is_ray_data(dataset) or isinstance(dataset, str | os.PathLike):
        dataset, files = stored_for_workers(dataset, name, launcher, cleanup)
    elif not is_map_style(dataset) or isinstance(dataset, dict):
        raise InputError(
            f"{name} is a {type(dataset).__name__}, whose rows can't be read by position. Give "
            "something with __len__ and __getitem__ (of a DataLoader, its dataset; of a "
            "DatasetDict, one split), a path, a pandas DataFrame or a Ray Dataset."
        )
    if not len(dataset):
        raise InputError(f"{name} has no rows.")
    rows = SeededRows(dataset, name, options.seed, options.collate or default_collate)
    if options.row_length is not None:
        rows = replace(rows, row_lengths=_lengths(rows, options.row_length, emit))
    return rows, Source(replace(rows, dataset=None) if files else rows, files)


def _lengths(rows: SeededRows, row_length: Any, emit: Listener) -> Indices:
    lengths = np.empty(len(rows), np.int64)
    for row in range(len(rows)):
        item = rows.row(row)
        with error_context(f"row_length, on row {row} of {rows.name},"):
            length = row_length(item)
        if not hasattr(length, "__index__") or length < 0:
            raise InputError(
                f"row_length gave {length!r:.80} for row {row} of {rows.name}. Return a count."
            )
        lengths[row] = length
        if row % 10_000 == 0:
            emit(Activity(f"Measuring {rows.name}", row))
    return lengths


def _note_changed_code(
    folder: Folder, previous: RunRecord, code: dict[str, str], emit: Listener
) -> None:
    """Only a notice: a mended bug or an added print must not cost a run its checkpoints."""
    with suppress(FileNotFoundError, ValueError):
        before = json.loads(folder.read(_CODE))
        if changed := [name for name in code if before.get(name) != code[name]]:
            kept = "is finished and is not trained again" * (previous.status == "finished")
            emit(
                Notice(
                    f"The code of {' and '.join(changed)} has changed, but the run in {folder} "
                    f"{kept or 'goes on from its last checkpoint'}. To train from the start with "
                    "the new code, choose another output_dir."
                )
            )


def _describe_plan(record: RunRecord, rows: int) -> str:
    recipe = record.recipe
    return (
        f"{rows:,} rows; {record.total_steps:,} steps of {recipe['global_batch_size']} at a "
        f"learning rate of {recipe['learning_rate']:g}, in {recipe['precision']} on "
        f"{recipe['device_type']}."
    )
