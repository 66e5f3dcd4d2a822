"""Shared by evaluate and predict: find a trained model, work out its task, and open the data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from isotrain.config.commands import InferenceOptions
from isotrain.data.table import Table
from isotrain.data.views import Roles
from isotrain.engine.plan import Budget
from isotrain.engine.seeds import generators_restored
from isotrain.events import Activity, Listener, Notice
from isotrain.models.building import ready_for_inference
from isotrain.models.loading_report import describe_ignored, ignored_modules
from isotrain.models.source import Source
from isotrain.system import library_logs
from isotrain.system.scratch import scratch_folder
from isotrain.workers.base import Launcher, SharedFolder
from isotrain.workers.launchers import open_launcher
from isotrain.workloads.recipe import MICRO_BATCH_TOKENS
from isotrain.workloads.text.accounting import name_unused
from isotrain.workloads.text.finding import ModelFinder
from isotrain.workloads.text.inputs import with_roles
from isotrain.workloads.text.plain_text import inference_purpose
from isotrain.workloads.text.rows import open_inference_rows
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tasks.choosing import read_settings, task_of_model
from isotrain.workloads.text.tasks.guessing import ColumnGuesser


@dataclass(frozen=True)
class TrainedModel:
    """What a worker needs to load the model."""

    task: Task
    weights: SharedFolder
    precision: str
    budget: Budget

    def load(self, device: torch.device) -> Any:
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return ready_for_inference(self.task.architecture, self.weights.local_path(), device, dtype)


@dataclass(frozen=True)
class Inference:
    options: InferenceOptions
    source: Source
    task: Task
    table: Table
    roles: Roles
    launcher: Launcher
    """The caller must enter it before use."""
    logs: Path

    def model_for_workers(self) -> TrainedModel:
        device_type = self.launcher.hardware().device_type
        tokens = self.options.micro_batch_tokens or MICRO_BATCH_TOKENS[device_type]
        weights = self.launcher.share(self.source.folder)
        return TrainedModel(self.task, weights, self.options.precision or "fp32", Budget(tokens, 1))


@contextmanager
def open_inference(
    options: InferenceOptions, data: object, emit: Listener, *, labelled: bool
) -> Iterator[Inference]:
    launcher = open_launcher(options)
    with ExitStack() as cleanup:
        logs = cleanup.enter_context(scratch_folder())
        cleanup.enter_context(library_logs.captured()).write_to(logs)
        emit(Activity(f"Fetching {options.model}"))
        source = ModelFinder(cleanup, emit)(options.model, weights=True, option="The model")
        saved, named = read_settings(source.folder), options.named_columns()
        trained_on = saved.columns if saved and options.task in (None, saved.task) else {}

        emit(Activity("Reading the data"))
        purpose = inference_purpose(options, source, labelled=labelled)
        selection = open_inference_rows(data, options, trained_on, purpose, emit)
        guesser = ColumnGuesser(selection.usable, named, trained_on)
        task = task_of_model(source, options, guesser)
        if task.trained_elsewhere:
            _announce_ignored_weights(task, source, emit)
        roles = with_roles(task, guesser, emit, labelled=labelled)
        task.settings.columns = roles.sources
        if labelled:
            name_unused(selection, roles.sources, emit)
        yield Inference(options, source, task, selection.rows, roles, launcher, logs)


def _announce_ignored_weights(task: Task, source: Source, emit: Listener) -> None:
    with generators_restored():
        loaded = task.architecture.pretrained(source.folder)
    # Many taggers are saved with a pooler that they never used.
    if ignored := [name for name in ignored_modules(loaded) if "pooler" not in name]:
        emit(Notice(describe_ignored(ignored)))
