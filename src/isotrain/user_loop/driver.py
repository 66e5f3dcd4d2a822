"""The part of `launch` that runs in the caller's process: set up, start workers, show progress."""

import json
import math
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from isotrain.config.commands import LaunchOptions
from isotrain.errors import InputError, IsotrainError, WorkerLostError
from isotrain.events import (
    Activity,
    Event,
    HistoryReplaced,
    Listener,
    Notice,
    Printed,
    Reported,
    Restarting,
)
from isotrain.results import LaunchResult
from isotrain.runs import lock
from isotrain.runs.publishing import log_folder
from isotrain.runs.storage import Folder
from isotrain.system.leases import Lease
from isotrain.system.scratch import cache_root
from isotrain.system.signals import stopping_on_signals
from isotrain.user_loop.base import describe_report
from isotrain.user_loop.checkpoints import History
from isotrain.user_loop.current import inside_launch
from isotrain.user_loop.worker import INVOCATION, LaunchJob
from isotrain.workers.base import Supervision
from isotrain.workers.launchers import open_launcher
from isotrain.workers.sharing import stored_for_workers

HISTORY = "history.jsonl"
_SECONDS_BETWEEN_LINES = 5.0


def launch(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    datasets: Mapping[str, Any],
    options: LaunchOptions,
    emit: Listener,
) -> LaunchResult:
    _check(function, datasets)
    launcher = open_launcher(options, restartable=options.max_failures > 0)
    stop = threading.Event()
    with stopping_on_signals(""), launcher, ExitStack() as cleanup:
        launcher.hardware()
        folder, invocation = launcher.on_leader(
            lambda: _open_folder(options.output_dir, cleanup, emit, stop.set)
        )
        logs = log_folder(folder, cleanup)
        listener = _ProgressListener(folder, emit)
        if launcher.leads:
            cleanup.callback(listener.write_history)
        if launcher.name in ("local", "ray"):
            emit(Notice(f"The workers' output is saved in {folder / 'logs'}."))
        shared = {}
        for name, dataset in datasets.items():
            emit(Activity(f"Reading the dataset {name!r}"))
            _, shared[name] = stored_for_workers(
                dataset, f"the dataset {name!r}", launcher, cleanup, emit
            )
        chosen = options.output_dir is not None
        job = LaunchJob(
            function, arguments, shared, folder, chosen, invocation, options.keep_checkpoints
        )
        emit(Activity("Running"))
        try:
            return launcher.run(job, Supervision(logs, listener, stop, options.max_failures))
        except WorkerLostError as error:
            raise WorkerLostError(
                f"{error}\nLaunch again with output_dir={str(folder)!r} to resume from the last "
                "checkpoint, or set max_failures to restart automatically."
            ) from None


def _check(function: object, datasets: object) -> None:
    if inside_launch():
        raise InputError("isotrain.launch can't be called from a function that it launched.")
    if not callable(function):
        raise InputError(
            f"isotrain.launch takes a function first, not a {type(function).__name__}. Write "
            "launch(function, *arguments), without calling the function."
        )
    if not isinstance(datasets, Mapping):
        raise InputError('datasets must be a dict by name, such as {"train": rows}.')


def _open_folder(
    output_dir: str | None, cleanup: ExitStack, emit: Listener, on_lost: Callable[[], None]
) -> tuple[Folder, str]:
    fresh = cache_root() / "launches" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    folder = Folder.at(output_dir or fresh)
    if not output_dir:
        cleanup.enter_context(Lease(fresh))
    if folder.has("run.json"):
        raise InputError(f"{folder} holds a run of isotrain.train. Choose another output_dir.")
    invocation = cleanup.enter_context(lock.hold(folder, emit, on_lost))
    folder.write(INVOCATION, invocation.encode())
    return folder, invocation


class _ProgressListener:
    """Shows what rank 0 reports and prints, and keeps the history in the output folder."""

    def __init__(self, folder: Folder, emit: Listener) -> None:
        self._folder, self._emit = folder, emit
        self._history: History = []
        self._shown_at = -math.inf
        self._unshown: dict[str, Any] | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case Printed(text):
                sys.stdout.write(text)
                sys.stdout.flush()
            case HistoryReplaced(history):
                self._history = list(history)
            case Reported(metrics, checkpointed):
                self._history.append(metrics)
                self._unshown = metrics
                if checkpointed or time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LINES:
                    self.write_history()
            case Restarting(reason):
                self._emit(Notice(f"Starting the function again. {reason}"))
            case _:
                self._emit(event)

    def write_history(self) -> None:
        if self._unshown is not None:
            self._emit(Notice(describe_report(self._unshown)))
            self._unshown, self._shown_at = None, time.monotonic()
        if self._history:
            with suppress(IsotrainError):  # The result and the checkpoints hold the history too.
                lines = "".join(json.dumps(report) + "\n" for report in self._history)
                self._folder.write(HISTORY, lines.encode())
