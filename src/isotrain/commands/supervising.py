"""What the driver does during training, for any kind of workload."""

import gc
import threading
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from isotrain.commands.run_keeper import RunKeeper
from isotrain.commands.train_worker import LastAndBest, TrainingJob
from isotrain.config.commands import Bookkeeping, CustomOptions, TrainOptions
from isotrain.errors import IsotrainError, PassTooLargeError, WorkerLostError
from isotrain.events import Activity, Event, Listener, Notice, Restarting, TrainingStarted
from isotrain.results import TrainResult
from isotrain.runs.branching import origin_folder
from isotrain.runs.checkpoints import DamagedCheckpointError
from isotrain.runs.metrics import metrics_at
from isotrain.runs.publishing import log_folder
from isotrain.runs.record import MODEL, RunRecord, weight_hashes
from isotrain.runs.report import REPORT, write_report
from isotrain.runs.storage import Folder
from isotrain.system.library_logs import LibraryLogs
from isotrain.system.memory import TRAINING_ADVICE
from isotrain.system.signals import stopping_on_signals
from isotrain.trackers.tracking import tracking
from isotrain.workers.base import Launcher, Supervision
from isotrain.workers.stalls import StalledError
from isotrain.workloads.base import Preparation
from isotrain.workloads.recipe import describe_plan
from isotrain.workloads.stepping import Execution


class Interrupts:
    """The first signal during training saves a checkpoint and stops. Ctrl-C then stops at once."""

    def __init__(self, emit: Listener, stop: threading.Event | None = None) -> None:
        self.stop = stop or threading.Event()
        self.training = False
        self._emit = emit

    def handled(self) -> AbstractContextManager[None]:
        return stopping_on_signals("Run the same command again to go on.", self._request_stop)

    def _request_stop(self) -> bool:
        at_once = not self.training or self.stop.is_set()
        self.stop.set()  # Always, in case a library swallows the KeyboardInterrupt.
        if at_once:
            return False
        # Print from a thread, because the signal may have interrupted another print.
        notice = Notice("Saving a checkpoint and stopping. Press Ctrl-C to stop without one.")
        threading.Thread(target=self._emit, args=(notice,), daemon=True).start()
        return True


@dataclass(frozen=True)
class Supervisor:
    """Locks the run folder, runs the workers, and exports the model."""

    folder: Folder
    launcher: Launcher
    options: TrainOptions | CustomOptions
    preparation: Preparation
    interrupts: Interrupts
    library_logs: LibraryLogs
    emit: Listener
    stop_after: int | None = None

    def run(self, wanted: RunRecord) -> TrainResult:
        keeper, launcher = RunKeeper(self.folder, self.emit), self.launcher
        with ExitStack() as cleanup:
            record = launcher.on_leader(
                lambda: keeper.open(wanted, cleanup, self.interrupts.stop.set)
            )
            trackers = self.options.report_to if launcher.leads else None
            track = cleanup.enter_context(tracking(trackers, self.folder, record, self.emit))
            if record.status == "finished":
                launcher.on_leader(lambda: self._restore_missing_model(record))
                return self._result(record, trained=False)

            logs = log_folder(self.folder, cleanup)
            if launcher.leads:
                self.library_logs.write_to(logs)
            launcher.on_leader(lambda: self.preparation.write_files(self.folder))
            last_step, best_step = self._train(record, keeper, logs, track)
            record = launcher.on_leader(lambda: self._finish(keeper, last_step, best_step))
            return self._result(record, trained=True)

    def _train(
        self, record: RunRecord, keeper: RunKeeper, logs: Path, track: Listener
    ) -> LastAndBest:
        def listen(event: Event) -> None:
            # Before any write, since the workers don't wait for it and soon have steps to save.
            if isinstance(event, TrainingStarted | Restarting):
                self.interrupts.training = isinstance(event, TrainingStarted)
            track(event)
            if isinstance(event, TrainingStarted) and launcher.leads:
                keeper.note_layout(event, options.strategy, launcher.name)
            if isinstance(event, Restarting):
                event = Notice(f"Restarting from the last checkpoint. {event.reason}")
            self.emit(event)

        launcher, options = self.launcher, self.options
        self.emit(Activity("Starting the workers"))
        self.emit(Notice(describe_plan(self.preparation.describe_data(), record)))
        workload, kept = self.preparation.workload(launcher), options.only(Bookkeeping)
        if launcher.leads and (metric := record.recipe.best_metric):
            keeper.record.higher_is_better = workload.higher_is_better(metric)  # For `status`.
        execution = Execution(
            options.strategy,
            options.compile,
            options.gradient_checkpointing,
            stop_after=self.stop_after,
        )
        parent = origin_folder(record.origin, options.branch_from) if record.origin else None
        supervision = Supervision(logs, listen, self.interrupts.stop, options.max_failures)
        # Only the leading driver gets TrainingStarted, so the others assume that training is on.
        # When one is interrupted, its worker asks all workers to stop.
        self.interrupts.training = not launcher.leads
        try:
            while True:
                try:
                    job = TrainingJob(self.folder, record, workload, execution, kept, parent)
                    return launcher.run(job, supervision)
                except PassTooLargeError as error:
                    if not launcher.starts_workers or self.interrupts.stop.is_set():
                        raise
                    execution = replace(execution, pass_tokens=error.smaller_tokens)
                    smaller = f"Passes now have at most {error.smaller_tokens:,}."
                    launcher.held.restore()
                    listen(Restarting(f"{error.problem} {smaller}"))
                gc.collect()  # A worker in this process leaves its model in reference cycles.
        except WorkerLostError as error:
            advice = "" if isinstance(error, StalledError) else f" {TRAINING_ADVICE}"
            raise WorkerLostError(
                f"{error}\nRun the same command again to resume from the last checkpoint, or add "
                f"--max-failures to restart automatically.{advice}"
            ) from None
        finally:
            self.interrupts.training = False

    def _finish(self, keeper: RunKeeper, last_step: int, best_step: int | None) -> RunRecord:
        exported = best_step or last_step
        self.emit(Activity("Writing the model"))
        try:
            self._export(keeper.update(final_step=last_step, exported_step=exported))
        except DamagedCheckpointError as error:
            if exported == last_step:
                raise
            self.emit(Notice(f"{error} That step was the best. Exporting the last step instead."))
            exported = last_step
            self._export(keeper.update(exported_step=exported))
        hashes = weight_hashes(self.folder) if keeper.record.recipe.exact else {}
        record = keeper.update(
            status="finished", metrics=metrics_at(self.folder, exported), sha256=hashes
        )
        try:
            write_report([self.folder], self.folder / REPORT)
        except IsotrainError as error:
            self.emit(Notice(f"The model was saved, but its report could not be written. {error}"))
        return record

    def _restore_missing_model(self, record: RunRecord) -> None:
        has_checkpoint = record.exported_step in record.checkpoints(self.folder).steps()
        if has_checkpoint and not (self.folder / MODEL).names():
            self._export(record)

    def _export(self, record: RunRecord) -> None:
        # If a worker ran in this process, its model is still in memory: hooks form cycles.
        gc.collect()
        self.launcher.held.restore()
        checkpoint = record.checkpoints(self.folder).open(record.exported_step or 0)
        self.preparation.export(self.folder, record, checkpoint)

    def _result(self, record: RunRecord, *, trained: bool) -> TrainResult:
        return TrainResult(
            output_dir=self.folder.url,
            model_dir=(self.folder / MODEL).url,
            steps=record.final_step or 0,
            exported_step=record.exported_step or 0,
            metrics=record.metrics,
            trained=trained,
            sha256=record.sha256,
        )
