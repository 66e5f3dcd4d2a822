"""`isotrain train`: train a built-in task or a user's own model, and write the run folder."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.models import MODELING_MODULES
from isotrain.results import TrainResult
from isotrain.system.imports import importing
from isotrain.workers.base import Launcher
from isotrain.workers.launchers import open_launcher

if TYPE_CHECKING:
    from isotrain.commands.supervising import Supervisor
    from isotrain.runs.record import RunRecord


def train(
    options: TrainOptions | CustomOptions,
    emit: Listener,
    stop: threading.Event | None = None,
    stop_after: int | None = None,
) -> TrainResult:
    """A signal sets `stop`, and so may the caller. For `stop_after`, see `Execution`."""
    launcher = open_launcher(options, restartable=options.max_failures > 0)
    with (
        launcher.warming_up(worker_modules(options)),
        prepared(options, launcher, emit, stop) as (supervisor, record),
    ):
        return replace(supervisor, stop_after=stop_after).run(record)


def worker_modules(options: TrainOptions | CustomOptions) -> list[str]:
    """What the workers will import. DeepSpeed is left out, as it needs settings of its own."""
    modules = ["isotrain.commands.train_worker", "torch._dynamo"]  # Every optimiser imports it.
    if isinstance(options, CustomOptions):
        return [*modules, "isotrain.workloads.custom.workload"]
    lora = ["isotrain.models.lora"] if options.lora_rank else []
    return [*modules, "isotrain.workloads.text.workload", *MODELING_MODULES, *lora]


@contextmanager
def prepared(
    options: TrainOptions | CustomOptions,
    launcher: Launcher,
    emit: Listener,
    stop: threading.Event | None = None,
) -> Iterator[tuple["Supervisor", "RunRecord"]]:
    """Check the options and read the data. Nothing is written to the run folder yet."""
    with importing():  # Only now, so that the driver's and the workers' imports overlap.
        from isotrain.commands.branching import find_start
        from isotrain.commands.run_keeper import has_progress
        from isotrain.commands.supervising import Interrupts, Supervisor
        from isotrain.commands.too_large import refuse_if_too_large
        from isotrain.config.resolved import CustomRecipe
        from isotrain.engine.seeds import generators_restored
        from isotrain.runs.older_reading import refusals_explained
        from isotrain.runs.record import read_output_folder
        from isotrain.runs.starts import note_start
        from isotrain.runs.storage import Folder
        from isotrain.strategies import strategy_class
        from isotrain.system import library_logs
        from isotrain.trackers import require_trackers
        from isotrain.workloads.base import Preparation
        from isotrain.workloads.branching import check_branch
        from isotrain.workloads.custom.preparation import CustomPreparation
        from isotrain.workloads.recipe import with_earlier_defaults
        from isotrain.workloads.text.preparation import TextPreparation

    custom = isinstance(options, CustomOptions)
    option = "output_dir" if custom else "--output-dir"
    if options.output_dir is None:
        raise InputError(f"{option} is required: name a new folder for the run.")
    folder = Folder.at(options.output_dir)
    with launcher.preparing():
        previous = read_output_folder(folder)
    if previous is not None and not has_progress(folder, previous):
        previous = None
    if previous is not None and isinstance(previous.recipe, CustomRecipe) != custom:
        other = "a Hugging Face model" if custom else "a model from your own code"
        raise InputError(f"{folder} holds a run of {other}. Choose another {option}.")
    with launcher.preparing():
        own, (previous, parent) = previous, find_start(options, previous, emit)
    strategy_class(options.strategy)  # These report a missing library before any slow work.
    require_trackers(options.report_to)
    interrupts = Interrupts(emit, stop)
    with ExitStack() as cleanup:
        cleanup.enter_context(interrupts.handled())
        cleanup.enter_context(generators_restored())
        logs = cleanup.enter_context(library_logs.captured())
        with launcher.preparing(), refusals_explained(folder, own):
            if isinstance(options, CustomOptions):
                preparation: Preparation = CustomPreparation(options, previous, emit)
            else:
                finished = own is not None and own.status == "finished"
                resumed = with_earlier_defaults(options, previous)
                vet = None if finished else partial(refuse_if_too_large, resumed, launcher)
                preparation = TextPreparation(options, previous, emit, cleanup, vet=vet)
        cleanup.enter_context(launcher)
        with launcher.preparing(), refusals_explained(folder, own):
            record = preparation.read_data(launcher, cleanup)
            for notice in check_branch(parent, record, preparation) if parent else ():
                emit(Notice(notice))
            note_start(record, options)
        supervisor = Supervisor(folder, launcher, options, preparation, interrupts, logs, emit)
        yield supervisor, record
