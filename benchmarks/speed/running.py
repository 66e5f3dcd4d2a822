"""Run isotrain or a peer in a new process, and measure its time and memory from outside."""

import gc
import json
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from isotrain.system.overrides import environment
from isotrain.workers.machine import LOOPBACK_COLLECTIVES, usable_cores

Started = tuple[int, Callable[[], int | None]]
"""A process's id, and a function that gives its exit code once it has ended."""

_LIBRARIES = [
    "transformers.trainer",
    "transformers.pipelines",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
    "isotrain.commands.train",
]


@dataclass(frozen=True)
class Measured:
    steps: list[dict[str, float]]
    started: float
    seconds: float
    """How long the whole process ran."""
    peak_mib: float
    """The GPU's peak allocated memory, or else peak resident memory over all the processes."""
    warm_up: int

    @property
    def rate(self) -> float:
        """Tokens per second without padding, leaving out the steps that warm up."""
        elapsed = self.steps[-1]["ended"] - self.steps[self.warm_up - 1]["ended"]
        return sum(step["tokens"] for step in self.steps[self.warm_up :]) / elapsed

    @property
    def first_step_seconds(self) -> float:
        return self.steps[0]["ended"] - self.started


def run(
    side: str,
    request: Mapping[str, Any],
    trials: Sequence[Mapping[str, Any]],
    *,
    processes: int = 1,
    saves: bool = True,
) -> list[Measured]:
    """Run ours.py or peers.py, as `side` says. The cache is empty, so the run must tokenise."""
    steps_only = request.get("steps_only", False)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        files = {"output_dir": str(folder / "run"), "result": str(folder / "result.json")}
        content = {**request, **files, "trials": trials, "saves": saves and not steps_only}
        (folder / "request.json").write_text(json.dumps(content))
        variables = {"ISOTRAIN_CACHE": str(folder / "cache")}
        if request["device"] == "cpu":  # On a GPU, the peers fetch kernels from the Hub.
            variables["HF_HUB_OFFLINE"] = "1"
        launcher = [sys.executable]
        if processes > 1:
            launcher += _torchrun(processes, folder)
            variables |= LOOPBACK_COLLECTIVES | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            variables["OMP_NUM_THREADS"] = str(max(1, usable_cores() // processes))
        script = Path(__file__).with_name(f"{side}.py")
        started = time.time()
        command = [*launcher, str(script), str(folder / "request.json")]
        start = _fork if steps_only and processes == 1 else _spawn
        peak = _watch(*start(command, variables, folder / "log"), folder / "log")
        seconds = time.time() - started
        results = json.loads((folder / "result.json").read_text())
    warm_up = request.get("warm_up", 1)
    return [
        Measured(steps, started, seconds, steps[-1].get("gpu_bytes", peak) / 2**20, warm_up)
        for steps in results
    ]


def alternate(
    contenders: Mapping[str, Callable[[], list[Measured]]], rounds: int
) -> dict[str, list[Measured]]:
    """Run the contenders in turn in each round, so that a slow spell tends to affect them all."""
    results: dict[str, list[Measured]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name] += contender()
    return results


def spread(values: Sequence[float], form: str = ",.0f", unit: str = "") -> str:
    """Format the median, with the range in brackets."""
    return (
        f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"
    )


def ratios(ours: Sequence[Measured], theirs: Sequence[Measured]) -> str:
    return spread([a.rate / b.rate for a, b in zip(ours, theirs, strict=True)], ".2f", "x")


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
    context.set_forkserver_preload(_LIBRARIES)
    process = context.Process(target=_run_script, args=(command[1:], variables, log))
    # With this variable, looking for a GPU doesn't start CUDA, which can't survive a fork.
    with environment(variables | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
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


def _watch(pid: int, exit_code: Callable[[], int | None], log: Path) -> int:
    process = psutil.Process(pid)
    family, looks, peak = [process], 0, 0
    while exit_code() is None:
        with suppress(psutil.Error):
            if looks % 20 == 0:
                family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        looks += 1
        time.sleep(0.05)
    if exit_code():
        sys.exit(f"A run failed:\n{log.read_text()}")
    return peak
