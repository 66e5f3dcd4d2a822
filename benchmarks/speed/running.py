"""Run isotrain and its peers in processes of their own, and time them from outside.

A shared machine's speed drifts by more than the differences to be measured. So on a CPU, the
programs take turns of a second during their timed steps: one runs while the others are suspended,
and each one's clock counts only its own turns. They start, warm up and save without interruption.
"""

import gc
import json
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from isotrain.system.overrides import environment
from isotrain.workers.machine import LOOPBACK_COLLECTIVES, usable_cores

Started = tuple[int, Callable[[], int | None]]
"""A process's id, and a function that gives its exit code once it has ended."""

TURN_SECONDS = 1.0
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "NO"}
_LIBRARIES = [
    "transformers.trainer",
    "transformers.pipelines",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
    "isotrain.commands.supervising",
    "isotrain.workloads.text.preparation",
]


class FailedError(Exception):
    """A program failed, so its benchmark has no result."""


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class Program:
    script: Path
    request: Mapping[str, Any]
    trials: Sequence[Mapping[str, Any]] = ({},)
    """The settings that the script runs, one after another."""
    processes: int = 1
    """With more than one, torchrun starts the script."""
    saves: bool = True


OURS, PEERS = (Path(__file__).with_name(name) for name in ("ours.py", "peers.py"))


@dataclass(frozen=True)
class Measured:
    """One trial. Its times are on the program's own clock, which starts with its process."""

    tokens: list[int]
    ends: list[float]
    warm_up: int
    seconds: float
    """How long the whole process ran."""
    peak_mib: float
    """The GPU's peak allocated memory, or else peak resident memory over all the processes."""

    @property
    def rate(self) -> float:
        """Tokens per second without padding, leaving out the steps that warm up."""
        if not self.ends:  # The trial ran out of memory.
            return 0.0
        return sum(self.tokens[self.warm_up :]) / (self.ends[-1] - self.ends[self.warm_up - 1])

    @property
    def epoch_seconds(self) -> float:
        """The whole process without its steps in the second epoch, whose rows vary by sampler."""
        return self.seconds - (self.ends[-1] - self.ends[-1 - self.warm_up])


@contextmanager
def starting_fork_server() -> Iterator[None]:
    """During the block, start the process that is forked when only a program's steps are timed."""
    multiprocessing.set_forkserver_preload(_LIBRARIES)
    # With this variable, looking for a GPU doesn't start CUDA, which can't survive a fork.
    with environment(_OFFLINE | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
        multiprocessing.forkserver.ensure_running()
    yield
    # Wait for its imports, which would slow the first measurement down.
    idle = multiprocessing.get_context("forkserver").Process(target=int)
    idle.start()
    idle.join()


def take_turns(programs: Sequence[Program], deadline: float) -> list[list[Measured]]:
    """Run each program once, and return the measurements of its trials."""
    with ExitStack() as cleanup:
        runs = [cleanup.enter_context(closing(_Run(program))) for program in programs]
        while unfinished := [run for run in runs if not run.finished]:
            for run in unfinished:
                run.take_turn(deadline, alone=len(unfinished) == 1)
        return [run.measured() for run in runs]


class _Run:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = Path(self._temporary.name)
        self._family: list[psutil.Process] = []
        self._turns: list[tuple[float, float]] = []
        self._peak = 0
        self.finished = False

    def take_turn(self, deadline: float, *, alone: bool) -> None:
        # A GPU would go on with the work that a suspended program has queued.
        on_cpu = self._program.request["options"]["device"] == "cpu"
        shares = on_cpu and not alone
        began, looks = time.time(), 0
        if self._turns:
            self._tell_family(psutil.Process.resume)
        else:
            pid, self._exit_code = self._start()
            self._family = [psutil.Process(pid)]
        while self._exit_code() is None:
            if time.time() > deadline:
                raise OutOfTimeError
            with suppress(psutil.Error):
                if looks % 20 == 19:
                    self._find_family()
                self._peak = max(self._peak, sum(p.memory_info().rss for p in self._family))
            looks += 1
            time.sleep(0.05)
            # The script keeps this file for as long as its timed steps last.
            if shares and time.time() - began >= TURN_SECONDS and (self._folder / "timed").exists():
                self._find_family()
                self._tell_family(psutil.Process.suspend)
                break
        else:
            self.finished = True
        self._turns.append((began, time.time()))
        if self.finished and self._exit_code():
            raise FailedError((self._folder / "log").read_text(errors="replace")[-6000:])

    def measured(self) -> list[Measured]:
        return [
            Measured(
                [step["tokens"] for step in trial["steps"]],
                [self._clock(step["ended"]) for step in trial["steps"]],
                self._program.request["warm_up"],
                self._clock(time.time()),
                trial.get("gpu_bytes", self._peak) / 2**20,
            )
            for trial in json.loads((self._folder / "result.json").read_text())
        ]

    def close(self) -> None:
        if self._family and not self.finished:
            self._find_family()
            self._tell_family(psutil.Process.kill)
            while self._exit_code() is None:
                time.sleep(0.05)
        self._temporary.cleanup()

    def _clock(self, moment: float) -> float:
        return sum(max(0, min(moment, ended) - began) for began, ended in self._turns)

    def _find_family(self) -> None:
        with suppress(psutil.Error):
            self._family[1:] = self._family[0].children(recursive=True)

    def _tell_family(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                action(process)

    def _start(self) -> Started:
        """Start the script with an empty token cache, so that it must tokenise."""
        program, folder = self._program, self._folder
        steps_only = program.request["steps_only"]
        more = {"trials": program.trials, "saves": program.saves and not steps_only}
        (folder / "request.json").write_text(json.dumps({**program.request, **more}))
        variables = _OFFLINE | {"ISOTRAIN_CACHE": str(folder / "cache")}
        launcher = [sys.executable]
        if program.processes > 1:
            launcher += _torchrun(program.processes, folder)
            variables |= LOOPBACK_COLLECTIVES | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            variables["OMP_NUM_THREADS"] = str(max(1, usable_cores() // program.processes))
        elif program.script == PEERS:  # Given several GPUs, Trainer would multiply its batch.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[0]
        start = _fork if steps_only and program.processes == 1 else _spawn
        return start([*launcher, str(program.script), str(folder)], variables, folder / "log")


def _torchrun(processes: int, folder: Path) -> list[str]:
    """Arguments for torchrun with a file store, as its TCP store listens on every interface."""
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--rdzv-backend=c10d"),
        *("--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'meet'}"),
        "--local-addr=127.0.0.1",
    ]


def _spawn(command: list[str], variables: dict[str, str], log: Path) -> Started:
    with log.open("w") as file:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file)
    return process.pid, process.poll


def _fork(command: list[str], variables: dict[str, str], log: Path) -> Started:
    """Like `_spawn`, from a process that has imported the libraries and has run nothing."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_run_script, args=(command[1:], variables, log))
    process.start()
    return process.pid, lambda: process.exitcode


def _run_script(arguments: list[str], variables: dict[str, str], log: Path) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(variables)
    sys.argv = arguments
    gc.freeze()  # Or the first full collection copies every page that the libraries use.
    runpy.run_path(arguments[0], run_name="__main__")
