"""`isotrain replay`: take one step of a run again, list its rows, and compare it with the log."""

from contextlib import ExitStack

from isotrain.commands.replay.recorded import RecordedRun
from isotrain.commands.train import worker_modules
from isotrain.config.commands import ReplayOptions, TrainOptions
from isotrain.events import Activity, Event, Listener, Notice, Restarting
from isotrain.results import ReplayResult
from isotrain.runs.branching import origin_folder
from isotrain.system.imports import importing
from isotrain.system.scratch import scratch_folder
from isotrain.system.signals import stopping_on_signals
from isotrain.workers.base import Launcher, Supervision
from isotrain.workers.launchers import open_launcher


def replay(options: ReplayOptions, emit: Listener) -> ReplayResult:
    run = RecordedRun.open(options.run, options.step)
    training = run.training_options(options)
    launcher = open_launcher(training, restartable=options.max_failures > 0)
    with launcher.warming_up([*worker_modules(training), "isotrain.commands.replay.worker"]):
        return _replay(run, options, training, launcher, emit)


def _replay(
    run: RecordedRun,
    options: ReplayOptions,
    training: TrainOptions,
    launcher: Launcher,
    emit: Listener,
) -> ReplayResult:
    with importing():  # Only now, so that the driver's and the workers' imports overlap.
        from isotrain.commands.replay.rows import list_rows
        from isotrain.commands.replay.verdict import judge
        from isotrain.commands.replay.worker import ReplayJob
        from isotrain.engine.seeds import generators_restored
        from isotrain.strategies import strategy_class
        from isotrain.system import library_logs
        from isotrain.workloads.stepping import Execution
        from isotrain.workloads.text.preparation import TextPreparation

    def show_activity(event: Event) -> None:
        if isinstance(event, Activity):  # Training has given the notices about the inputs.
            emit(event)

    def listen(event: Event) -> None:
        emit(Notice(f"Starting again. {event.reason}") if isinstance(event, Restarting) else event)

    strategy_class(options.strategy)  # This reports a missing library before any slow work.
    with ExitStack() as cleanup:
        cleanup.enter_context(stopping_on_signals("The run was not changed."))
        cleanup.enter_context(generators_restored())
        cleanup.enter_context(library_logs.captured())
        with launcher.preparing(), run.refusals_explained():
            preparation = TextPreparation(
                training, run.record, show_activity, cleanup, with_rows=True
            )
        cleanup.enter_context(launcher)
        launcher.hardware()  # Outside the block, as too little hardware is not about the inputs.
        with launcher.preparing(), run.refusals_explained():
            run.require_same_inputs(preparation.read_data(launcher, cleanup))

        emit(Activity("Starting the workers"))
        execution = Execution(
            options.strategy,
            options.compile,
            options.gradient_checkpointing,
            options.micro_batch_tokens,
        )
        workload, origin = preparation.workload(launcher), run.record.origin
        parent = origin_folder(origin, options.branch_from) if origin else None
        job = ReplayJob(run.folder, run.record, workload, execution, options.step, parent)
        logs = cleanup.enter_context(scratch_folder())
        replayed = launcher.run(job, Supervision(logs, listen, max_failures=options.max_failures))

        def conclude() -> ReplayResult:
            rows = list_rows(replayed, preparation, training.decimal, launcher, emit)
            return judge(run.record, run.log, replayed, rows)

        return launcher.on_leader(conclude)
