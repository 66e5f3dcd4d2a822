"""Run isotrain or a peer in a new process, and measure its time and memory from outside."""

import json
import os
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

from isotrain.workers.machine import LOOPBACK_COLLECTIVES, usable_cores


@dataclass(frozen=True)
class Measured:
    steps: list[dict[str, float]]
    started: float
    seconds: float
    """How long the whole process ran."""
    peak_mib: float
    """Peak resident memory, summed over the process and its children."""

    @property
    def rate(self) -> float:
        """Tokens per second without padding, leaving out the first step, which warms up."""
        elapsed = self.steps[-1]["ended"] - self.steps[0]["ended"]
        return sum(step["tokens"] for step in self.steps[1:]) / elapsed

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
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        files = {"output_dir": str(folder / "run"), "result": str(folder / "result.json")}
        content = {**request, **files, "trials": trials, "saves": saves}
        (folder / "request.json").write_text(json.dumps(content))
        variables = {"ISOTRAIN_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
        launcher = [sys.executable]
        if processes > 1:
            launcher += _torchrun(processes, folder)
            variables |= LOOPBACK_COLLECTIVES | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            variables["OMP_NUM_THREADS"] = str(max(1, usable_cores() // processes))
        script = Path(__file__).with_name(f"{side}.py")
        started = time.time()
        peak = _watch([*launcher, str(script), str(folder / "request.json")], variables, folder)
        seconds = time.time() - started
        results = json.loads((folder / "result.json").read_text())
    return [Measured(steps, started, seconds, peak / 2**20) for steps in results]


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


def _watch(command: list[str], variables: dict[str, str], folder: Path) -> int:
    peak = 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
    family, looks = [process], 0
    while process.poll() is None:
        with suppress(psutil.Error):
            if looks % 20 == 0:
                family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        looks += 1
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{subprocess.list2cmdline(command)} failed:\n{(folder / 'log').read_text()}")
    return peak
