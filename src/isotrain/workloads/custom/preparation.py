"""Prepare a user's own model on the driver: check it, open the data, choose the defaults."""

import json
import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from isotrain.config.commands import CustomOptions
from isotrain.config.resolved import OWN_MODEL
from isotrain.data.indexed import is_map_style, is_ray_data
from isotrain.data.sources import is_a
from isotrain.engine.order import Indices
from isotrain.errors import InputError
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.record import RunRecord, SourceUse
from isotrain.runs.saved import SavedStep
from isotrain.runs.storage import Folder
from isotrain.strategies import strategy_class
from isotrain.system.failures import error_context
from isotrain.workers.base import Launcher
from isotrain.workers.sharing import stored_for_workers
from isotrain.workloads.base import Split
from isotrain.workloads.custom.dataset import DatasetExamples
from isotrain.workloads.custom.fingerprints import code_hash, content_hash, data_hash
from isotrain.workloads.custom.model import summarize
from isotrain.workloads.custom.workload import CustomWorkload, SharedDataset
from isotrain.workloads.ordering import TrainingSource
from isotrain.workloads.recipe import (
    SGD_LEARNING_RATE,
    Defaults,
    make_record,
    with_earlier_defaults,
)

_CODE = "code.json"
_FUNCTIONS = ("model", "loss", "collate", "metrics")
_DEFAULTS = Defaults(global_batch_size=32, epochs=1)
_MICRO_BATCH_SIZE = 32
_LEARNING_RATES = {"adamw": 1e-3, "sgd": SGD_LEARNING_RATE}


class CustomPreparation:
    def __init__(self, options: CustomOptions, previous: RunRecord | None, emit: Listener) -> None:
        self._options = with_earlier_defaults(options, previous)
        self._previous, self._emit = previous, emit
        self._code = {name: code_hash(getattr(options, name)) for name in _FUNCTIONS}
        if options.coupled_loss:
            self._code["coupled_loss"] = code_hash(options.coupled_loss)
        emit(Activity("Building the model"))
        self._model = summarize(options.model, options.optimizer, options.seed, options.strategy)
        self._splits: dict[Split, SharedDataset] = {}

    def read_data(self, launcher: Launcher, cleanup: ExitStack) -> RunRecord:
        options, template, hardware = self._options, self._model.template, launcher.hardware()
        train = self._open("train_data", launcher, cleanup)
        held_out = None if options.eval_data is None else self._open("eval_data", launcher, cleanup)
        fingerprints = {
            "model": self._model.fingerprint,
            "optimizer": content_hash(template.groups) if template else None,
            "train_data": data_hash(train, self._emit),
            "eval_data": data_hash(held_out, self._emit) if held_out else None,
        }
        resolved: dict[str, object] = {"micro_batch_size": None}
        if options.row_length is None:
            size = options.micro_batch_size or _MICRO_BATCH_SIZE
            resolved = {"micro_batch_size": size, "micro_batch_tokens": None}
        if template:
            resolved |= {"optimizer": template.kind.__name__, "learning_rate": template.peak_rate}
        elif options.learning_rate is None:
            resolved["learning_rate"] = _LEARNING_RATES[options.optimizer]
        source = SourceUse(name="train_data", content=fingerprints["train_data"], rows=len(train))
        self._record = make_record(
            options,
            self._previous,
            hardware,
            [TrainingSource(source, train.lengths)],
            _DEFAULTS,
            fingerprints,
            task=OWN_MODEL,
            model=getattr(options.model, "__qualname__", type(options.model).__name__),
            train_data=f"{len(train):,} rows",
            eval_data=held_out and f"{len(held_out):,} rows",
            **resolved,
        )
        if self._previous is not None and options.output_dir is not None:
            folder = Folder.at(options.output_dir)
            _warn_of_changed_code(folder, self._previous, self._code, self._emit)
        return self._record

    def check_branch(self, parent: SavedStep) -> None:
        """The record's fingerprints cover all that a checkpoint depends on."""

    def describe_data(self) -> str:
        return str(self._record.recipe.train_data)

    def workload(self, launcher: Launcher) -> CustomWorkload:
        options = self._options
        return CustomWorkload(
            self._record,
            options.model,
            self._model.reused,
            options.loss,
            options.coupled_loss,
            options.metrics,
            self._model.template,
            self._splits,
            options.dataloader_workers,
            shards_weights=strategy_class(options.strategy).shards_weights,
        )

    def write_files(self, run: Folder) -> None:
        run.write_json(_CODE, self._code)

    def export(self, run: Folder, record: RunRecord, checkpoint: Checkpoint) -> None:
        self._model.export(run, record, checkpoint)

    def _open(self, name: Split, launcher: Launcher, cleanup: ExitStack) -> DatasetExamples:
        """Open a split for the driver, and keep what the workers need to open it."""
        self._emit(Activity(f"Reading {name}"))
        options = self._options
        dataset, files = getattr(options, name), None
        is_table = is_a(dataset, "pandas", "DataFrame") or is_ray_data(dataset)
        if is_table or isinstance(dataset, str | os.PathLike):
            dataset, files = stored_for_workers(dataset, name, launcher, cleanup, self._emit)
        elif not is_map_style(dataset) or isinstance(dataset, dict):
            raise InputError(
                f"{name} is a {type(dataset).__name__}, whose rows can't be read by position. Give "
                "a path, a pandas DataFrame, a Ray Dataset, or anything with __len__ and "
                "__getitem__. For a DataLoader, give its dataset. For a DatasetDict, one split."
            )
        if not len(dataset):
            raise InputError(f"{name} has no rows.")
        rows = DatasetExamples(dataset, name, options.seed, options.collate or default_collate)
        if options.row_length is not None:
            rows = replace(rows, row_lengths=_lengths(rows, options.row_length, self._emit))
        self._splits[name] = SharedDataset(replace(rows, dataset=None) if files else rows, files)
        return rows


def _lengths(rows: DatasetExamples, row_length: Any, emit: Listener) -> Indices:
    lengths = np.empty(len(rows), np.int64)
    for row in range(len(rows)):
        item = rows.row(row)
        with error_context(f"row_length, on row {row} of {rows.name},"):
            length = row_length(item)
        if not hasattr(length, "__index__") or length < 0:
            raise InputError(
                f"row_length gave {length!r:.80} for row {row} of {rows.name}. "
                "Return an integer that is 0 or more."
            )
        lengths[row] = length
        if row % 10_000 == 0:
            emit(Activity(f"Measuring {rows.name}", row))
    return lengths


def _warn_of_changed_code(
    folder: Folder, previous: RunRecord, code: dict[str, str], emit: Listener
) -> None:
    """Warn but don't refuse, so that a run can resume after a bug fix or an added print."""
    with suppress(FileNotFoundError, ValueError):
        before = json.loads(folder.read(_CODE))
        if changed := [name for name in code | before if before.get(name) != code.get(name)]:
            kept = "is finished and is not trained again" * (previous.status == "finished")
            emit(
                Notice(
                    f"The code of {' and '.join(changed)} has changed, but the run in {folder} "
                    f"{kept or 'resumes from its last checkpoint'}. To train from the start with "
                    "the new code, choose another output_dir."
                )
            )
