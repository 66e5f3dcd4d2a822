"""`isotrain train`: train a built-in task or a user's own model, and write the run folder."""

from contextlib import ExitStack

from isotrain.commands import train_worker
from isotrain.commands.run_keeper import has_progress
from isotrain.commands.supervising import Interrupts, Supervisor
from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.resolved import CustomRecipe
from isotrain.engine.seeds import generators_restored
from isotrain.errors import InputError
from isotrain.events import Listener
from isotrain.results import TrainResult
from isotrain.runs.older_reading import refusals_explained
from isotrain.runs.record import read_output_folder
from isotrain.runs.storage import Folder
from isotrain.strategies import strategy_class
from isotrain.system import library_logs
from isotrain.trackers import tracker_class
from isotrain.workers.launchers import open_launcher
from isotrain.workloads.base import Preparation
from isotrain.workloads.custom.preparation import CustomPreparation
from isotrain.workloads.text.preparation import TextPreparation


def train(options: TrainOptions | CustomOptions, emit: Listener) -> TrainResult:
    custom = isinstance(options, CustomOptions)
    option = "output_dir" if custom else "--output-dir"
    if options.output_dir is None:
        raise InputError(f"{option} is required: name a new folder for the run.")
    folder = Folder.at(options.output_dir)
    kind = CustomPreparation if custom else TextPreparation
    previous = read_output_folder(folder)
    if previous is not None and not has_progress(folder, previous):
        previous = None
    if previous is not None and isinstance(previous.recipe, CustomRecipe) != custom:
        other = "a Hugging Face model" if custom else "a model from your own code"
        raise InputError(f"{folder} holds a run of {other}. Choose another {option}.")
    launcher = open_launcher(options, restartable=options.max_failures > 0)
    strategy_class(options.strategy)  # These report a missing library before any slow work.
    if options.report_to:
        tracker_class(options.report_to)
    interrupts = Interrupts(emit)
    with ExitStack() as cleanup:
        cleanup.enter_context(interrupts.handled())
        cleanup.enter_context(launcher.warming_up([train_worker.__name__, *kind.worker_modules]))
        cleanup.enter_context(generators_restored())
        logs = cleanup.enter_context(library_logs.captured())
        with refusals_explained(folder, previous):
            if isinstance(options, CustomOptions):
                preparation: Preparation = CustomPreparation(options, previous, emit)
            else:
                preparation = TextPreparation(options, previous, emit, cleanup)
        cleanup.enter_context(launcher)
        with refusals_explained(folder, previous):
            record = preparation.read_data(launcher, cleanup)
        supervisor = Supervisor(folder, launcher, options, preparation, interrupts, logs, emit)
        return supervisor.run(record)
