"""Run several drivers side by side as Ray Tune trials, each with workers of its own.

A trial's process is only a driver. It runs on this node, with this process's folder, variables and
cache, and Ray Train places its workers. So Tune can't see what a trial needs, and `_Admission`
starts one only when the cluster has room for all of its workers.
"""

import io
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray import tune
from ray.tune.search import Searcher

from isotrain.errors import IsotrainError, RunError
from isotrain.events import Event, Listener
from isotrain.system.failures import pickled
from isotrain.system.overrides import environment

Driver = Callable[[Listener, threading.Event], IsotrainError | None]
"""Sends its events to the listener, stops when the flag is set, and returns its failure."""

_POLL_SECONDS = 0.2
_SETTINGS = {
    "TUNE_DISABLE_AUTO_INIT": "1",  # Ray's own start would query cloud metadata addresses.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
}


@dataclass(frozen=True)
class _Work:
    drivers: list[bytes]
    """Unpickled only after `variables` are set, since libraries read some when imported."""
    variables: dict[str, str]
    directory: Path
    going: Path
    """The trials stop when this file is gone. Tune's own way would cut their checkpoints short."""


def run_trials(
    drivers: Sequence[Driver],
    room: Callable[[], int],
    receive: Callable[[int, Event], None],
    ended: Callable[[int, IsotrainError | None], None],
    stop: threading.Event,
) -> None:
    """`room` says how many may run at once. The callbacks get a driver's index."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    with tempfile.TemporaryDirectory(prefix="isotrain-", ignore_cleanup_errors=True) as storage:
        work = _Work([*map(pickled, drivers)], dict(os.environ), Path.cwd(), Path(storage, "going"))
        work.going.touch()
        # Tune prints a table even when it is told to be silent.
        with environment(_SETTINGS), redirect_stdout(io.StringIO()):
            tune.run(
                tune.with_parameters(_trial, work=work),
                name="sweep",
                storage_path=storage,
                # A bundle can't be empty, and a head node often has no CPUs to give.
                resources_per_trial=tune.PlacementGroupFactory(
                    [{"memory": 1}], bundle_label_selector=[here]
                ),
                search_alg=_Admission(len(drivers), room, stop),
                num_samples=len(drivers),
                callbacks=[_Relay(receive, ended, stop, work.going)],
                raise_on_failed_trial=False,
                verbose=0,
            )


def _trial(config: dict[str, Any], work: _Work) -> None:
    os.environ.update(work.variables)
    os.chdir(work.directory)
    stop, reporting = threading.Event(), threading.Lock()

    def watch() -> None:
        while work.going.exists():
            time.sleep(_POLL_SECONDS)
        stop.set()

    def report(kind: str, content: object) -> None:
        with reporting:
            tune.report({kind: cloudpickle.dumps(content)})

    threading.Thread(target=watch, daemon=True).start()
    driver: Driver = pickle.loads(work.drivers[config["index"]])
    if not stop.is_set():
        report("ended", driver(lambda event: report("event", event), stop))


class _Admission(Searcher):
    """Hands out the trials in order, as room for them appears."""

    def __init__(self, count: int, room: Callable[[], int], stop: threading.Event) -> None:
        super().__init__()
        self._count, self._room, self._stop = count, room, stop
        self._started = self._running = 0

    def suggest(self, trial_id: str) -> Any:
        if self._started == self._count or self._stop.is_set():
            return Searcher.FINISHED
        if self._running and self._running >= self._room():
            return None
        self._started, self._running = self._started + 1, self._running + 1
        return {"index": self._started - 1}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._running -= 1

    def save(self, checkpoint_path: str) -> None:
        """A sweep resumes from its run folders, so Tune has nothing to keep."""


@dataclass(eq=False)
class _Relay(tune.Callback):
    receive: Callable[[int, Event], None]
    ended: Callable[[int, IsotrainError | None], None]
    stop: threading.Event
    going: Path

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self.stop.is_set():
            self.going.unlink(missing_ok=True)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        for kind, handle in (("event", self.receive), ("ended", self.ended)):
            if kind in result:
                handle(trial.config["index"], pickle.loads(result[kind]))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        lost = "Its driver ended unexpectedly, usually for running out of memory."
        self.ended(trial.config["index"], RunError(f"{lost}\nRay says: {trial.get_error()}"))
