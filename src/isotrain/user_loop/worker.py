"""The part of `launch` that runs on each worker: call the function, and handle its reports."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from isotrain.data.indexed import IndexedRows
from isotrain.errors import InputError, StoppedError, did_you_mean
from isotrain.events import HistoryReplaced, Listener, Notice, Printed, Reported
from isotrain.results import LaunchResult
from isotrain.runs import lock
from isotrain.runs.record import LAUNCH_MARKER
from isotrain.runs.storage import Folder
from isotrain.system import progress
from isotrain.system.scratch import scratch_folder
from isotrain.user_loop.base import CurrentWorker, Location, plain_metrics
from isotrain.user_loop.checkpoints import Checkpoints, History
from isotrain.user_loop.current import as_current_worker
from isotrain.user_loop.environment import as_under_torchrun, prints_copied
from isotrain.workers import group
from isotrain.workers.base import SharedFolder, Worker
from isotrain.workers.in_process import DriverWorker
from isotrain.workers.sharing import require_shared

INVOCATION = LAUNCH_MARKER
# A report to Ray Train blocks on its controller, so most reports without a checkpoint are not sent.
_SECONDS_BETWEEN_FORWARDS = 10.0


@dataclass(frozen=True)
class LaunchJob:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    datasets: Mapping[str, SharedFolder]
    folder: Folder
    folder_was_chosen: bool
    invocation: str
    keep_checkpoints: int | None

    def __call__(self, worker: Worker) -> LaunchResult:
        with ExitStack() as cleanup:
            cleanup.enter_context(progress.during("running"))
            cleanup.enter_context(as_under_torchrun(worker))
            current = _LaunchedWorker(self, worker, cleanup)
            if self.folder_was_chosen:
                current.check_storage()
            if worker.rank == 0 and not isinstance(worker, DriverWorker):
                cleanup.enter_context(prints_copied(lambda text: worker.emit(Printed(text))))
            cleanup.enter_context(as_current_worker(current))
            value = self.function(*self.arguments)
            return current.finish(value if worker.rank == 0 else None)


class _LaunchedWorker(CurrentWorker):
    def __init__(self, job: LaunchJob, worker: Worker, cleanup: ExitStack) -> None:
        self.rank, self.world_size, self.device = worker.rank, worker.world_size, worker.device
        self._job, self._worker, self._cleanup = job, worker, cleanup
        self._emit: Listener = worker.emit if worker.rank == 0 else lambda event: None
        require_lock = partial(lock.require_held, job.folder, job.invocation, INVOCATION)
        self._checkpoints = Checkpoints(
            job.folder / "checkpoints", job.keep_checkpoints, self._emit, require_lock
        )
        self._history: History = []
        self._latest: Folder | None = None
        self._downloads: dict[Folder, Path] = {}
        self._datasets: dict[str, IndexedRows] = {}
        self._storage_checked = False
        self._next_forward = 0.0
        self._emit(HistoryReplaced([]))

    def report(self, metrics: Mapping[str, Any], checkpoint: Location | None = None) -> None:
        plain = plain_metrics(metrics)
        due = time.monotonic() > self._next_forward
        flags = self._gather_flags((checkpoint is not None, self._worker.stop_requested(), due))
        saving, stopping, forwarding = map(any, zip(*flags, strict=True))
        if saving:
            self.check_storage()
            source = None if checkpoint is None else Path(checkpoint)
            self._latest = self._checkpoints.save(source, [*self._history, plain])
        self._history.append(plain)
        self._emit(Reported(plain, saving))
        if saving or forwarding:
            self._worker.report(plain, str(self._latest) if saving else None)
            self._next_forward = time.monotonic() + _SECONDS_BETWEEN_FORWARDS
        if saving and stopping:
            raise StoppedError(f"Stopped after saving {self._latest}. Run it again to resume.")

    def latest_checkpoint(self) -> Path | None:
        stored = self._checkpoints.newest()
        if stored is None:
            return None
        if self._latest is None:
            self._latest, self._history = stored.folder, list(stored.history)
            self._emit(HistoryReplaced(stored.history))
            self._emit(Notice(f"Resuming from {stored.folder}."))
        if stored.folder.local_path:
            return stored.folder.local_path
        if stored.folder not in self._downloads:
            scratch = self._cleanup.enter_context(scratch_folder())
            self._downloads[stored.folder] = stored.download(scratch)
        return self._downloads[stored.folder]

    def dataset(self, name: str) -> IndexedRows:
        known = self._job.datasets
        if name not in known:
            raise InputError(
                f"There is no dataset called {name!r}.{did_you_mean(str(name), known)} "
                f"isotrain.launch was given {', '.join(map(repr, known)) or 'none'} in datasets=."
            )
        if name not in self._datasets:
            self._datasets[name] = IndexedRows(known[name].local_path())
        return self._datasets[name]

    def check_storage(self) -> None:
        def written_by_this_driver() -> bool:
            return folder.has(INVOCATION) and folder.read(INVOCATION) == invocation.encode()

        folder, invocation = self._job.folder, self._job.invocation
        if not self._storage_checked:
            require_shared(folder, written_by_this_driver, "output_dir")
        self._storage_checked = True

    def finish(self, value: Any) -> LaunchResult:
        self._gather_flags(None)
        return LaunchResult(
            metrics=self._history[-1] if self._history else {},
            history=self._history,
            checkpoint=self._latest.url if self._latest else None,
            value=value,
        )

    def _gather_flags(self, own: tuple[bool, ...] | None) -> list[Any]:
        """A worker whose function has returned sends None, so an extra `report` can't hang."""
        flags = group.gather(own)
        returned = [rank for rank, other in enumerate(flags) if other is None]
        if 0 < len(returned) < len(flags):
            reporting = next(rank for rank, other in enumerate(flags) if other is not None)
            raise InputError(
                f"Worker {reporting} called report after worker {returned[0]} had returned. "
                "Call report on every worker, the same number of times; only rank 0's metrics "
                "are kept."
            )
        return flags
