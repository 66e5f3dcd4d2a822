"""`isotrain status`: how far runs are, and what resumes them. It reads, and never writes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from isotrain.credentials import public, redact
from isotrain.errors import InputError, IsotrainError
from isotrain.runs.checkpoints import Checkpoint, DamagedCheckpointError
from isotrain.runs.command import resume_command
from isotrain.runs.liveness import is_held, state_of
from isotrain.runs.metrics import read_recent
from isotrain.runs.record import LAUNCH_MARKER, RECORD, RunRecord, require_record
from isotrain.runs.storage import Folder
from isotrain.runs.sweeps import SWEEP, read_sweep

_STEPS_TIMED = 50
_RUNS_AT_ONCE = 32


@dataclass(frozen=True)
class Best:
    metric: str
    value: float
    step: int


@dataclass
class RunStatus:
    """One entry of `--json`. docs/status.md describes the fields."""

    run: str
    state: str | None = None
    step: int | None = None
    total_steps: int | None = None
    checkpoint_step: int | None = None
    seconds_left: float | None = None
    best: Best | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None
    diverged: bool = False
    resume_command: str | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None


def status(locations: Sequence[str]) -> list[RunStatus]:
    """Look at all runs at once, since each may have to wait for a sign of life."""
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as threads:
        found = [each for runs in threads.map(_find_runs, locations) for each in runs]
        return list(threads.map(lambda run: _look(run) if isinstance(run, Folder) else run, found))


def _find_runs(location: str) -> list[Folder | RunStatus]:
    try:
        folder = Folder.at(location)
        if runs := _runs_in(folder, lists=True):
            return [*runs]
        raise InputError(
            f"{folder} holds no run. Name an --output-dir, or a folder of them. A run that has "
            f"just started writes its {RECORD} once it has read its data."
        )
    except IsotrainError as error:
        return [RunStatus(public(location), error=str(error))]


def _runs_in(folder: Folder, *, lists: bool) -> list[Folder]:
    if folder.parent.has(folder.name):
        return []
    if folder.has(RECORD) or folder.has(LAUNCH_MARKER):
        return [folder]
    found = []
    for name in folder.names() if lists or folder.has(SWEEP) else ():
        try:
            found += _runs_in(folder / name, lists=False)
        except IsotrainError:
            found.append(folder / name)  # Its own entry will say what is wrong.
    return found


def _look(folder: Folder) -> RunStatus:
    try:
        if not folder.has(RECORD) and folder.has(LAUNCH_MARKER):
            return _of_launch(folder)
        return _of_run(folder, require_record(folder))
    except IsotrainError as error:
        return RunStatus(str(folder), error=str(error))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = redact(f"{type(error).__name__}: {error}")
        return RunStatus(str(folder), error=f"The files of {folder} are damaged ({problem}).")


def _of_run(folder: Folder, record: RunRecord) -> RunStatus:
    state = state_of(folder, record)
    if record.status == "running":
        record = require_record(folder)  # It may have gone on during the wait.
    lines = read_recent(folder, _STEPS_TIMED) if record.layouts else []
    steps = [line for line in lines if "loss" in line]
    evaluations = [line for line in lines if "loss" not in line]
    found = RunStatus(str(folder), state, total_steps=record.total_steps)
    found.step = step = int(steps[-1]["step"]) if steps else record.first_step - 1
    checkpoint = _newest_checkpoint(folder, record)
    found.checkpoint_step = checkpoint.step if checkpoint else None
    found.best = _best(record, checkpoint, evaluations)
    found.metrics = evaluations[-1] if evaluations else {}
    if state == "finished":
        found.step, found.seconds_left = record.final_step or step, 0.0
        if found.step < record.total_steps:
            found.notes.append("--early-stopping ended it.")
    elif record.diverged:
        found.diverged = True
        found.notes.append("A resume would diverge again, unless a faulty device was the cause.")
    elif steps:
        done = step if state == "running" else found.checkpoint_step or record.first_step - 1
        pace = fmean(line["seconds"] for line in steps)
        found.seconds_left = round(max(0, record.total_steps - done) * pace, 1)
    if state == "running" and folder.local_path is None:
        found.notes.append("At a URL, steps are logged with each checkpoint, so it may be further.")
    if state == "failed" and record.failure:
        found.failure = redact(record.failure)
    if record.origin:
        found.notes.append(f"It is a branch, which starts after step {record.origin.step:,}.")
    if state != "finished" and folder.parent.has(SWEEP):
        found.notes.append(_about_trial(folder))
    command = resume_command(folder, record)
    found.resume_command = command.line
    found.notes += command.notes
    return found


def _newest_checkpoint(folder: Folder, record: RunRecord) -> Checkpoint | None:
    checkpoints = record.checkpoints(folder)
    for step in reversed(checkpoints.steps()):
        with suppress(DamagedCheckpointError):
            return checkpoints.open(step)
    return None


def _best(
    record: RunRecord, checkpoint: Checkpoint | None, evaluations: list[dict[str, Any]]
) -> Best | None:
    """By --best-metric or else the loss. An older run's checkpoint says which step that was."""
    name = f"eval_{record.recipe.best_metric or 'loss'}"
    values = {line["step"]: float(line[name]) for line in evaluations if line.get(name) is not None}
    if record.higher_is_better is not None or not record.recipe.best_metric:
        choose = max if record.higher_is_better else min
        step = choose(values, key=values.__getitem__, default=None)
    else:
        step = checkpoint.evaluation_state.best_step if checkpoint else record.exported_step
    return Best(name, values[step], int(step)) if step is not None and step in values else None


def _about_trial(folder: Folder) -> str:
    with suppress(IsotrainError):
        sweep = read_sweep(folder.parent)
        if folder.name in sweep.stopped_early:
            return "Its sweep stopped it early, because other trials were ahead."
        if folder.name in sweep.diverged:
            return "Its sweep skips it, because it diverged."
        if folder.name not in sweep.trials:
            return "It is not among the trials that its sweep was last given."
    if is_held(folder.parent):
        return "Its sweep is running, and decides when this trial trains."
    return "It is a sweep's trial. The same `isotrain sweep` command resumes all of them."


def _of_launch(folder: Folder) -> RunStatus:
    note = (
        "isotrain.launch ran your own function here. It doesn't record how far that is or how it "
        "ended, and no shell command resumes it. Run your program again, with the same output_dir."
    )
    return RunStatus(str(folder), "running" if is_held(folder) else "ended", notes=[note])
