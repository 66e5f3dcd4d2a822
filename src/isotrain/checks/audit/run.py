"""Run an audit: a pass on one worker, a pass on several, a replay if needed, then the checks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from isotrain.checks.audit.findings import Report
from isotrain.checks.audit.observations import Observations, Trace
from isotrain.checks.audit.passes import ScriptRunner, Start, filled_in, fresh_process
from isotrain.checks.audit.replay import plan_replay
from isotrain.checks.audit.rules import CHECKS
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
        raise InputError(f"--workers is {workers}. Give 2 or more, to compare with one worker.")
    if not timeout_seconds > 0:
        raise InputError(f"--timeout is {timeout_seconds:g}. Give a number of seconds above 0.")
    filled_in(arguments, workers, Path())  # Reject a bad placeholder before the first pass.

    with scratch_folder() as scratch:
        runner = ScriptRunner(
            Path(script).resolve(), arguments, scratch.resolve(), timeout_seconds, start
        )
        on_progress("Watching the script on 1 worker.")
        (one,), _ = runner.run(1)
        _require_training(one, "1 worker")
        on_progress(f"Watching the script on {workers} workers.")
        many, weights = runner.run(workers)
        for rank, trace in enumerate(many):
            _require_training(trace, f"worker {rank} of {workers}")
        seen = Observations(one, many)
        if replay := plan_replay(seen, weights):
            on_progress(f"Replaying the {workers} workers' first steps on 1 worker.")
            try:
                seen = replace(seen, replay=runner.run(1, replay)[0][0])
            except RunError as error:  # The audit built these batches, so don't blame the script.
                on_progress(f"The replay failed, so gradients can't be compared. {error}")
    return Report(str(script), workers, {name: check(seen) for name, check in CHECKS.items()})


def _require_training(trace: Trace, where: str) -> None:
    if not trace.steps:
        raise InputError(
            f"On {where}, the script ended without a step of a torch optimiser. It must train in "
            "the process that was started, as under torchrun. If it skipped a finished run, give "
            "it {scratch} as its output folder."
        )
