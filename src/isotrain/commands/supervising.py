"""The driver's half of training, whatever is being trained."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from isotrain.commands.exact import weight_hashes
from isotrain.commands.run_keeper import RunKeeper
from isotrain.commands.train_worker import TrainingJob
from isotrain.config.commands import Bookkeeping
from isotrain.config.layout import Layout
from isotrain.errors import IsotrainError, WorkerLostError
from isotrain.events import Activity, Event, Listener, Notice, Restarting, TrainingStarted
from isotrain.progress import tensorboard
from isotrain.results import TrainResult
from isotrain.runs.checkpoints import Checkpoint, DamagedCheckpointError
from isotrain.runs.metrics import read_metrics
from isotrain.runs.publishing import log_folder
from isotrain.runs.record import MODEL, RunRecord
from isotrain.runs.report import REPORT, write_report
from isotrain.runs.storage import Folder
from isotrain.system.library_logs import LibraryLogs
from isotrain.system.memory import TRAINING_ADVICE
from isotrain.system.signals import stopping_on_signals
from isotrain.workers.launchers.base import Launcher, Supervision
from isotrain.workloads.text.workload import Workload


class Interrupts:
    """The first signal during training asks for a save. Any other ends the run at once."""

    def __init__(self, emit: Listener) -> None:
        self.stop = threading.Event()
        self.training = False
        self._emit = emit

    @contextmanager
    def handled(self) -> Iterator[None]:
        with stopping_on_signals("Run the same command again to go on.", self._wind_up):
            yield

    def _wind_up(self) -> bool:
        if not self.training or self.stop.is_set():
            return False
        self.stop.set()
        # From a thread, since the signal may have landed in the middle of a print.
        notice = Notice("Saving a checkpoint and stopping. Interrupt again to stop without one.")
        threading.Thread(target=self._emit, args=(notice,), daemon=True).start()
        return True


@dataclass(frozen=True)
class Supervisor:
    folder: Folder
    launcher: Launcher
    layout: Layout
    bookkeeping: Bookkeeping
    interrupts: Interrupts
    library_logs: LibraryLogs
    emit: Listener

    def train(
        self,
        wanted: RunRecord,
        workload: Callable[[], Workload],
        begin: Callable[[], None],
        export: Callable[[RunRecord, Checkpoint], None],
    ) -> TrainResult:
        """`begin` and `export` run on the leader, before the workers start and after they end."""
        keeper, launcher = RunKeeper(self.folder, self.emit), self.launcher
        if self.bookkeeping.report_to:
            tensorboard.check_installed()
        with ExitStack() as cleanup:
            record = launcher.on_leader(
                lambda: keeper.open(wanted, cleanup, self.interrupts.stop.set)
            )
            mirror = None
            if self.bookkeeping.report_to and launcher.leads:
                mirror = cleanup.enter_context(tensorboard.mirrored(self.folder))
            if record.status == "finished":
                if mirror:
                    mirror.start_over(record.total_steps)
                if launcher.on_leader(lambda: self._lacks_model(record)):
                    launcher.on_leader(lambda: self._export(export, record))
                return self._result(record, trained=False)

            logs = log_folder(self.folder, cleanup)
            if launcher.leads:
                self.library_logs.write_to(logs)
            launcher.on_leader(begin)
            supervision = Supervision(
                logs, self._listener(keeper, mirror), self.interrupts.stop, self.layout.max_failures
            )
            self.emit(Activity("Starting the workers"))
            # A driver that doesn't lead hears no events, and its worker's vote stops the others.
            self.interrupts.training = not launcher.leads
            try:
                final_step, standing = launcher.run(self._job(record, workload()), supervision)
            except WorkerLostError as error:
                raise WorkerLostError(
                    f"{error}\nRun the same command again to go on from the last checkpoint, or "
                    f"add --max-failures to have that done for you. {TRAINING_ADVICE}"
                ) from None
            finally:
                self.interrupts.training = False

            def finish() -> RunRecord:
                exported = standing.best_step or final_step
                done = keeper.update(final_step=final_step, exported_step=exported)
                self.emit(Activity("Writing the model"))
                try:
                    self._export(export, done)
                except DamagedCheckpointError as error:
                    if exported == final_step:
                        raise
                    self.emit(Notice(f"{error} It was the best. Exporting the last step instead."))
                    exported = final_step
                    self._export(export, keeper.update(exported_step=exported))
                hashes = weight_hashes(self.folder) if done.recipe.get("exact") else {}
                metrics = self._metrics_at(exported)
                done = keeper.update(status="finished", metrics=metrics, sha256=hashes)
                self._write_report()
                return done

            return self._result(launcher.on_leader(finish), trained=True)

    def _job(self, record: RunRecord, workload: Workload) -> TrainingJob:
        kept = self.bookkeeping
        return TrainingJob(
            self.folder,
            record,
            workload,
            self.layout.strategy,
            kept.eval_steps,
            kept.save_steps,
            kept.save_minutes * 60,
            kept.keep_checkpoints,
        )

    def _listener(self, keeper: RunKeeper, mirror: tensorboard.Mirror | None) -> Listener:
        def listen(event: Event) -> None:
            if mirror:
                mirror.show(event)
            if isinstance(event, TrainingStarted) and self.launcher.leads:
                keeper.note_layout(event, self.layout.strategy, self.launcher.name)
            if isinstance(event, TrainingStarted | Restarting):
                self.interrupts.training = isinstance(event, TrainingStarted)
            if isinstance(event, Restarting):
                event = Notice(f"Restarting from the last checkpoint. {event.reason}")
            self.emit(event)

        return listen

    def _write_report(self) -> None:
        try:
            write_report([self.folder], self.folder / REPORT)
        except IsotrainError as error:
            self.emit(Notice(f"The model is whole, but there is no report. {error}"))

    def _lacks_model(self, record: RunRecord) -> bool:
        has_source = record.exported_step in record.checkpoints(self.folder).steps()
        return has_source and not (self.folder / MODEL).names()

    def _export(self, export: Callable[[RunRecord, Checkpoint], None], record: RunRecord) -> None:
        gc.collect()  # A lone worker's model, which its hooks hold in cycles, is still in memory.
        checkpoint = record.checkpoints(self.folder).open(record.exported_step or 0)
        checkpoint.verify()
        export(record, checkpoint)

    def _metrics_at(self, step: int) -> dict[str, float]:
        records = [record for record in read_metrics(self.folder) if record["step"] == step]
        return {
            name: value
            for record in records
            for name, value in record.items()
            if name == "loss" or name.startswith("eval_")
        }

    def _result(self, record: RunRecord, *, trained: bool) -> TrainResult:
        return TrainResult(
            output_dir=str(self.folder),
            model_dir=str(self.folder / MODEL),
            steps=record.final_step or 0,
            exported_step=record.exported_step or 0,
            metrics=record.metrics,
            trained=trained,
            sha256=record.sha256,
        )
