"""Run trials: one after another in this process, or side by side on Ray Tune."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from isotrain.commands.supervising import Interrupts
from isotrain.commands.sweep.planning import PlannedTrial
from isotrain.commands.train import train
from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.layout import Placement
from isotrain.config.sweeping import Trial, describe
from isotrain.errors import InputError, IsotrainError, StoppedError, counted
from isotrain.events import Activity, Evaluated, Event, Listener, Notice, TrialEvent
from isotrain.runs import lock
from isotrain.runs.record import require_record
from isotrain.system.failures import as_failure
from isotrain.trackers.tracking import tracking
from isotrain.workers.base import Supervision

Ended = Callable[[Trial, IsotrainError | None], None]


@dataclass(frozen=True)
class Stretch:
    """A trial's training up to its next round, or to its end."""

    options: TrainOptions | CustomOptions
    stop_after: int | None

    def __call__(self, emit: Listener, stop: threading.Event) -> IsotrainError | None:
        """Return the failure, which must not end the other trials."""
        try:
            train(self.options, emit, stop, self.stop_after)
        except Exception as error:
            if not (isinstance(error, StoppedError) and self.stop_after):
                return as_failure(error, "The trial")  # A copy: the traceback holds the model.
        return None


@contextmanager
def connected(placement: Placement) -> Iterator[None]:
    """On Ray, open the one connection that Tune and all trials use."""
    with ExitStack() as cleanup:
        if placement.uses_ray:
            from isotrain.workers.ray.launcher import RayLauncher, cpus_per_worker

            # A trial reserves a CPU for each thread, so a Ray that starts here needs that many.
            spare_cpus = placement.worker_range[1] * (cpus_per_worker(placement) - 1)
            cleanup.enter_context(RayLauncher(placement, spare_cpus)).connect()
        yield


def catch_up_trackers(planned: PlannedTrial, emit: Listener) -> None:
    """A trial that has ended is not started again, so its trackers get what they lack here."""
    folder, names = planned.folder, planned.trial.options.report_to
    # If the folder is in use, someone is training the trial by hand.
    with suppress(StoppedError, InputError), lock.hold(folder, emit, on_lost=lambda: None):
        record = require_record(folder)
        with tracking(names, folder, record, emit):
            if record.status != "finished":
                raise StoppedError("The trackers take this for the run's state.")


def one_by_one(
    work: Sequence[tuple[Trial, Stretch]], ended: Ended, interrupts: Interrupts, emit: Listener
) -> None:
    for number, (trial, stretch) in enumerate(work, 1):
        if interrupts.stop.is_set():
            return
        emit(Notice(f"\nTrial {number} of {len(work)}: {describe(trial.settings)}"))
        ended(trial, stretch(emit, interrupts.stop))
        gc.collect()  # The next trial sizes its passes by the memory that is free.
        torch.cuda.empty_cache()


def side_by_side(
    work: Sequence[tuple[Trial, Stretch]],
    ended: Ended,
    interrupts: Interrupts,
    emit: Listener,
    logs: Path,
) -> None:
    from isotrain.workers.ray.launcher import RayLauncher

    left = len(work)

    def receive(index: int, event: Event) -> None:
        emit(TrialEvent(describe(work[index][0].settings), event))

    def one_ended(index: int, failure: IsotrainError | None) -> None:
        nonlocal left
        left -= 1
        emit(Activity(f"Training: {left} of {counted(len(work), 'trial')} left"))
        ended(work[index][0], failure)

    emit(Activity(f"Training {counted(len(work), 'trial')}"))
    drivers = [partial(_without_steps, stretch) for _, stretch in work]
    with RayLauncher(work[0][0].options) as launcher:
        interrupts.training = True
        try:
            launcher.side_by_side(
                drivers, receive, one_ended, Supervision(logs, emit, interrupts.stop)
            )
        finally:
            interrupts.training = False


def _without_steps(stretch: Stretch, emit: Listener, stop: threading.Event) -> IsotrainError | None:
    """Each event waits for Tune, and the steps of many trials would be too many to read."""

    def listen(event: Event) -> None:
        if isinstance(event, Notice | Evaluated):
            emit(event)

    return stretch(listen, stop)
