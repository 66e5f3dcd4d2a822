"""Run one pass: start the script in each worker process, and collect the workers' traces."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from isotrain.checks.audit.observations import Failure, Replay, Trace, WorkerSpec
from isotrain.checks.audit.workspace import mirror, remove_created
from isotrain.errors import InputError, RunError, WorkerError, counted
from isotrain.workers.machine import LOOPBACK_COLLECTIVES, usable_cores

ENVIRONMENT = {
    # Compiled code would bypass the hooks.
    "TORCHDYNAMO_DISABLE": "1",
    "PYTORCH_JIT": "0",
    "WANDB_MODE": "disabled",
    "TORCHELASTIC_RUN_ID": "isotrain-audit",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",  # Libraries insist on one. Nothing listens there.
    "GROUP_RANK": "0",
    **LOOPBACK_COLLECTIVES,
}
_LOG_LINES = 15
_PLACEHOLDER = re.compile(r"\{\s*(?:(?:(\d+)\s*/\s*)?workers|(scratch))\s*\}")


class _SkippedRowsError(Exception):
    """The script failed after the audit shortened an evaluation. It may need every row."""


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


Start = Callable[[Path, dict[str, str], Path, Path], Process]
"""Starts a worker in its own process group, given its spec file, environment, cwd and log file."""


def fresh_process(spec: Path, environment: dict[str, str], cwd: Path, log: Path) -> Process:
    program = "isotrain.checks.audit.hooks.process"
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", program, str(spec)],
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


@dataclass(frozen=True)
class ScriptRunner:
    script: Path
    arguments: Sequence[str]
    scratch: Path
    timeout_seconds: float
    start: Start

    def run(self, workers: int, replay: Replay | None = None) -> tuple[list[Trace], Path]:
        """Return each worker's trace, and the path where rank 0 may have saved its weights."""
        try:
            return self._run(workers, replay, whole_evaluations=False)
        except _SkippedRowsError:
            return self._run(workers, replay, whole_evaluations=True)

    def _run(
        self, workers: int, replay: Replay | None, whole_evaluations: bool
    ) -> tuple[list[Trace], Path]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with ExitStack() as cleanup:
            files = folder / "files"
            cleanup.callback(shutil.rmtree, files, ignore_errors=True)
            # TMPDIR is outside the scratch folder, because a Unix socket's path must be short.
            temporary = cleanup.enter_context(
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            )
            here = Path.cwd().resolve()
            cwd = mirror(here, files / "root")
            (files / "scratch").mkdir()
            script = self.script
            if script.is_relative_to(here):
                script = cwd / script.relative_to(here)
            arguments = filled_in(self.arguments, workers, files / "scratch")
            first = WorkerSpec(script, arguments, 0, workers, os.getpid(), self.scratch, folder)
            first = replace(first, replay=replay, whole_evaluations=whole_evaluations)
            specs = [replace(first, rank=rank) for rank in range(workers)]
            cleanup.callback(remove_created, first.created)
            processes = []
            for spec in specs:
                file = folder / f"spec-{spec.rank}"
                file.write_bytes(pickle.dumps(spec))
                environment = _environment(spec, temporary, files / "cache")
                processes.append(self.start(file, environment, cwd, spec.log))
                cleanup.callback(_end, processes[-1])
            try:
                return self._traces(specs, processes), first.weights
            except (InputError, RunError) as error:
                raise type(error)(str(error).replace(str(cwd), str(here))) from None

    def _traces(self, specs: list[WorkerSpec], processes: list[Process]) -> list[Trace]:
        """Wait for every trace. Finished workers stay alive, or peers would lose a connection."""
        deadline = time.monotonic() + self.timeout_seconds
        waiting, traces = list(specs), {}
        on = f"on {counted(len(specs), 'worker')}"
        while waiting:
            time.sleep(0.02)
            for spec in list(waiting):
                rank, status = spec.rank, processes[spec.rank].poll()
                if spec.outcome.exists():
                    outcome = pickle.loads(spec.outcome.read_bytes())
                elif status is not None:
                    outcome = Failure(f"It exited with status {status}.")
                else:
                    continue
                if isinstance(outcome, Trace):
                    traces[rank] = outcome
                    waiting.remove(spec)
                elif outcome.refused:
                    raise InputError(outcome.message)
                elif outcome.after_skipping:
                    raise _SkippedRowsError
                else:
                    raise WorkerError(
                        f"The script failed {on}, in worker {rank}.{_last_output(spec)}\n"
                        f"{outcome.message.rstrip()}"
                    )
            if waiting and time.monotonic() > deadline:
                ended = "".join(
                    f"Worker {rank} had finished, so the others may be waiting for it. "
                    for rank in sorted(traces)[:1]
                )
                raise RunError(
                    f"Worker {waiting[0].rank} was still running after {self.timeout_seconds:g} s "
                    f"{on}. {ended}If the script is only slow, raise --timeout."
                    f"{_last_output(waiting[0])}"
                )
        return [traces[rank] for rank in sorted(traces)]


def _environment(spec: WorkerSpec, temporary: str, cache: Path) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // spec.workers)),
        **os.environ,
        **ENVIRONMENT,
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(spec.rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(spec.workers)),
        "TMPDIR": temporary,
        "ISOTRAIN_CACHE": str(cache),
    }


def _end(process: Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_output(spec: WorkerSpec) -> str:
    lines = spec.log.read_text(errors="replace").strip().splitlines()[-_LOG_LINES:]
    return "".join([" Its last output:", *(f"\n  {line}" for line in lines)]) if lines else ""


def filled_in(arguments: Sequence[str], workers: int, scratch: Path) -> list[str]:
    """Replace the placeholders {workers}, {32/workers} and {scratch} in the script's arguments."""

    def value(match: re.Match[str]) -> str:
        if match[2]:
            return str(scratch)
        if match[1] is None:
            return str(workers)
        share, left = divmod(int(match[1]), workers)
        if left or not share:
            raise InputError(
                f"{match[0]} doesn't divide evenly among {workers} workers. Choose a multiple of "
                f"{workers}, or another --workers."
            )
        return str(share)

    return [_PLACEHOLDER.sub(value, argument) for argument in arguments]
