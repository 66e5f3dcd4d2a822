"""Shared by evaluate and predict: find a trained model, work out its task, and open the data."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from isotrain.commands.batch_sizes import batch_tokens
from isotrain.config.commands import InferenceOptions
from isotrain.data.table import Table
from isotrain.data.views import Roles
from isotrain.engine.plan import Budget
from isotrain.engine.seeds import generators_restored
from isotrain.events import Activity, Listener, Notice
from isotrain.models.building import ready_for_inference
from isotrain.models.fast import speed_up
from isotrain.models.loading_report import describe_ignored, ignored_modules
from isotrain.models.needed_files import needed_files
from isotrain.models.source import Source
from isotrain.system import library_logs
from isotrain.system.scratch import scratch_folder
from isotrain.workers.agreement import require_agreement
from isotrain.workers.base import Launcher, SharedFolder
from isotrain.workers.launchers import open_launcher
from isotrain.workloads.text.accounting import name_unused
from isotrain.workloads.text.code_in_use import describe_unused
from isotrain.workloads.text.examining import Examiner
from isotrain.workloads.text.facts import model_facts
from isotrain.workloads.text.finding import ModelFinder
from isotrain.workloads.text.inputs import with_roles
from isotrain.workloads.text.plain_text import inference_purpose
from isotrain.workloads.text.rows import open_inference_rows
from isotrain.workloads.text.starting_model import StartingModel, starting_model_of
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import read_settings, task_of_model
from isotrain.workloads.text.tasks.guessing import ColumnGuesser

Read = TypeVar("Read")


@dataclass(frozen=True)
class TrainedModel:
    """What a worker needs to load the model."""

    task: Task
    weights: SharedFolder
    precision: str
    budget: Budget
    start: StartingModel | None = None
    """If given, `weights` are the files of the model that training started from."""

    def load(self, device: torch.device, *, fast: bool) -> Any:
        """With `fast`, the model takes its fast path, if that agrees with its own code."""
        folder, dtype = self.weights.local_path(), _dtype(self.precision)
        if self.start is None:
            model = ready_for_inference(self.task.architecture, folder, device, dtype)
        else:
            model = self.start.load(self.task, folder, device, dtype)
        if fast:
            speed_up(model)
            Examiner(self.task, model, device, self.precision).check_fast_path()
        return model


@dataclass(frozen=True)
class Inference:
    options: InferenceOptions
    source: Source
    task: Task
    launcher: Launcher
    """The caller must enter it before use."""
    logs: Path
    start: tuple[StartingModel, Source] | None
    """What training started from, if the task's scores need it."""

    def model_for_workers(self, *, generates: bool = False) -> TrainedModel:
        hardware = self.launcher.hardware()
        precision = self.options.precision or ("bf16" if hardware.supports_bf16 else "fp32")
        tokens = self.options.micro_batch_tokens or batch_tokens(
            self.task.architecture, hardware, _dtype(precision).itemsize, generates=generates
        )
        if not self.launcher.starts_workers:  # Each worker has found the model for itself.
            facts = partial(model_facts, self.task, self.source.folder)
            require_agreement(lambda: facts() | {"--precision": precision})
        weights = self.launcher.share(self.source.folder, needed_files)
        return TrainedModel(self.task, weights, precision, Budget(tokens))

    def start_for_workers(self, trained: TrainedModel) -> TrainedModel | None:
        if self.start is None:
            return None
        start, source = self.start
        weights = self.launcher.share(source.folder, needed_files)
        return replace(trained, weights=weights, start=start)


@dataclass(frozen=True)
class Data:
    table: Table
    roles: Roles


@contextmanager
def open_inference(
    options: InferenceOptions,
    read: Callable[[Source], tuple[Task, Read]],
    emit: Listener,
    *,
    labelled: bool,
) -> Iterator[tuple[Inference, Read]]:
    """`read` sets up the model's task and opens its data, as `open_data` does."""
    launcher = open_launcher(options)
    with ExitStack() as cleanup:
        logs = cleanup.enter_context(scratch_folder())
        cleanup.enter_context(library_logs.captured()).write_to(logs)
        with launcher.preparing():
            emit(Activity(f"Fetching {options.model}"))
            find = ModelFinder(cleanup, emit, trusted=options.trust_remote_code)
            source = find(options.model, weights=True, option="The model")
            task, data = read(source)
            if notice := describe_unused(source):
                emit(Notice(notice))
            start = None
            if labelled and task.needs_reference:
                first = starting_model_of(task, source)
                start = first, first.find(find)
        yield Inference(options, source, task, launcher, logs, start), data


def open_data(
    options: InferenceOptions, data: object, emit: Listener, model: Source, *, labelled: bool
) -> tuple[Task, Data]:
    saved, named = read_settings(model.folder), options.named_columns()
    trained_on = saved.columns if saved and options.task in (None, saved.task) else {}

    emit(Activity("Reading the data"))
    purpose = inference_purpose(options, model, labelled=labelled)
    selection = open_inference_rows(data, options, trained_on, purpose, emit)
    guesser = ColumnGuesser(selection.usable, named, trained_on)
    task = task_of_model(model, options, guesser)
    if task.trained_elsewhere:
        _announce_ignored_weights(task, model, emit)
    roles = with_roles(task, guesser, emit, labelled=labelled)
    task.settings.columns = roles.sources
    if labelled:
        name_unused(selection, roles.sources, emit)
    return task, Data(selection.rows, roles)


def _dtype(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _announce_ignored_weights(task: Task, source: Source, emit: Listener) -> None:
    with generators_restored():
        loaded = task.architecture.pretrained(source.folder)
    # Many taggers are saved with a pooler that they never used.
    if ignored := [name for name in ignored_modules(loaded) if "pooler" not in name]:
        emit(Notice(describe_ignored(ignored)))
