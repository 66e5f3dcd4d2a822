"""A whole audit: two or three passes over the script, and the verdicts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from isotrain.checks.audit.arguments import filled_in
from isotrain.checks.audit.findings import Report
from isotrain.checks.audit.judging import judge
from isotrain.checks.audit.observations import Observations, Trace
from isotrain.checks.audit.passes import Passes, Start, fresh_process
from isotrain.checks.audit.replay import plan_replay
from isotrain.errors import InputError, RunError
from isotrain.system.scratch import scratch_folder

WORKERS = 2
TIMEOUT_SECONDS = 1800.0


def audit(
    script: str | Path,
    arguments: Sequence[str] = (),
    *,
    workers: int = WORKERS,
    timeout_seconds: float = TIMEOUT_SECONDS,
    on_progress: Callable[[str], None] = lambda message: None,
    start: Start = fresh_process,
) -> Report:
    if not Path(script).is_file():
        raise InputError(f"There is no script at {script}. Give the path of a Python file.")
    if workers < 2:
        raise InputError(
            f"--workers is {workers}, but one is compared with several. Give 2 or more."
        )
    if not timeout_seconds > 0:
        raise InputError(f"--timeout is {timeout_seconds:g}. Give a number of seconds above 0.")
    filled_in(arguments, workers, Path())

    with scratch_folder() as scratch:
        passes = Passes(
            Path(script).resolve(), arguments, scratch.resolve(), timeout_seconds, start
        )
        on_progress("Watching the script on 1 worker.")
        (one,), _ = passes.run(1)
        _require_training(one, "1 worker")
        on_progress(f"Watching the script on {workers} workers.")
        many, weights = passes.run(workers)
        for rank, trace in enumerate(many):
            _require_training(trace, f"worker {rank} of {workers}")
        seen = Observations(one, many)
        if replay := plan_replay(seen, weights):
            on_progress(f"Repeating the first steps of {workers} workers on 1.")
            try:
                seen = replace(seen, replay=passes.run(1, replay)[0][0])
            except RunError as error:  # A batch of the audit's making is not the script's fault.
                on_progress(f"That failed, so gradients can't be compared. {error}")
    return Report(str(script), workers, judge(seen))


def _require_training(trace: Trace, where: str) -> None:
    if not trace.steps:
        raise InputError(
            f"On {where}, the script ended without a step of a torch optimiser. It must train in "
            "the process that was started, as under torchrun. If it found a finished run, give it "
            "{scratch} as its output folder."
        )
