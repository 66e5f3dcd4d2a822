"""Send a run's events to its trackers, from the driver that holds the run's lock."""

import json
import math
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from isotrain.credentials import public, redact
from isotrain.errors import DivergedError, IsotrainError, StoppedError
from isotrain.events import (
    Activity,
    Evaluated,
    Event,
    Listener,
    Notice,
    StepFinished,
    TrainingStarted,
)
from isotrain.runs.checkpoints import digest
from isotrain.runs.metrics import read_metrics
from isotrain.runs.record import RunRecord, read_record
from isotrain.runs.storage import Folder
from isotrain.system.scratch import scratch_folder
from isotrain.trackers.base import Ending, Row, TrackedRun, numbers
from isotrain.trackers.relay import Relay

IDENTITY = "tracking.json"


@contextmanager
def tracking(
    names: Sequence[str] | None, folder: Folder, record: RunRecord, emit: Listener
) -> Iterator[Listener]:
    """Give a listener that never waits or raises. How the block ends is the run's final state."""
    relays: list[Relay] = []

    def track(event: Event) -> None:
        for relay in relays:
            if (rows := _rows(event, folder)) is not None:
                relay.send(rows)

    with ExitStack() as cleanup:
        try:
            if names:
                files = folder.local_path or cleanup.enter_context(_uploaded(folder, emit))
                identity, finished = _identify(folder, record), record.status == "finished"
                run = TrackedRun(identity, folder, files, _parameters(record), finished)
                for name in names:
                    relays.append(Relay(name, run, emit))
                    relays[-1].send(_saved_history(folder, record))
        except (IsotrainError, OSError) as error:
            emit(Notice(f"--report-to could not start, which doesn't affect the run: {error}"))
        try:
            yield track
        except BaseException as error:
            stopped = isinstance(error, StoppedError | KeyboardInterrupt)
            may_follow = not isinstance(error, DivergedError)
            ending = Ending("stopped" if stopped else "failed", evaluation_may_follow=may_follow)
            _close(relays, ending, emit)
            raise
        if relays:
            _close(relays, _final(folder), emit)


@contextmanager
def _uploaded(folder: Folder, emit: Listener) -> Iterator[Path]:
    """The driver uploads, since the program may have set up the file system in its own process."""
    with scratch_folder() as files:
        try:
            yield files
        finally:
            try:
                for each in files.iterdir():
                    folder.remove(each.name)
                    (folder / each.name).upload(each)
            except (IsotrainError, OSError) as error:
                emit(Notice(f"--report-to could not upload its files. {error}"))


def _close(relays: Sequence[Relay], ending: Ending, emit: Listener) -> None:
    since = time.monotonic()
    try:
        for relay in relays:
            relay.send(ending)
        for relay in relays:
            emit(Activity(f"Sending the last metrics to {relay.name}"))
            relay.close(since)
    finally:
        for relay in relays:
            relay.kill()


def _rows(event: Event, folder: Folder) -> Iterable[Row] | None:
    match event:
        case TrainingStarted(completed_steps):
            return _history(folder, completed_steps)
        case StepFinished(record):
            return [Row.of(record)]
        case Evaluated(step, metrics):
            return [Row.of({"step": step} | {f"eval_{name}": v for name, v in metrics.items()})]
    return None


def _history(folder: Folder, last_step: float) -> Iterator[Row]:
    for record in read_metrics(folder) if last_step else ():
        if record["step"] <= last_step:
            yield Row.of(record)


def _saved_history(folder: Folder, record: RunRecord) -> Iterator[Row]:
    """For a run that has finished, or that fails before it trains: neither sends any event."""
    if record.status == "finished":
        yield from _history(folder, math.inf)
    else:
        yield from _history(folder, max(record.checkpoints(folder).complete_steps(), default=0))


def _final(folder: Folder) -> Ending:
    with suppress(IsotrainError):
        if record := read_record(folder):
            metrics = numbers({f"final/{name}": value for name, value in record.metrics.items()})
            return Ending("finished", record.exported_step or 0, metrics)
    return Ending("finished")


def _identify(folder: Folder, record: RunRecord) -> str:
    """A run that saved nothing may be replaced by another recipe, which then gets its own id."""
    recipe = digest([record.fingerprint, record.model_dump(mode="json", include={"weight_plan"})])
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads(folder.read(IDENTITY))
        if stored["recipe"] == recipe:
            return uuid.UUID(stored["id"]).hex
    folder.write_json(IDENTITY, {"id": (new := uuid.uuid4().hex), "recipe": recipe})
    return new


def _parameters(record: RunRecord) -> dict[str, Any]:
    recipe = record.recipe.model_dump(mode="json") | {"total_steps": record.total_steps}
    return {name: _masked(value) for name, value in recipe.items() if value is not None}


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_masked(key): _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_masked, value)]
    return redact(public(value)) if isinstance(value, str) else value
