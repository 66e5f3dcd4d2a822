"""Measure a CPU worker's peak memory under each strategy, using `isotrain train`. Linux only.

    python benchmarks/sharding_memory.py [--workers 4] [--model NAME] [--exact] [STRATEGY ...]

For each strategy, a run loads the model, trains with AdamW in fp32 and saves after every step. The
benchmark stops it with SIGTERM and starts it again, so that it also resumes and exports.

The figure is the largest worker's peak resident memory (VmHWM), minus that of an idle process that
has imported the same modules. Resident pages of memory-mapped files count in full.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from isotrain.config.registry import STRATEGIES

STEPS = 3
WORDS = ["the", "a", "worker", "model", "holds", "saves", "every", "small", "part", "again"]
IDLE = """
import isotrain.engine.loop, isotrain.workers.worker_process, transformers
transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM
print(open("/proc/self/status").read())
"""


def peak_mib(status: str) -> float:
    found = re.search(r"VmHWM:\s+(\d+) kB", status)
    return int(found[1]) / 1024 if found else 0.0


def watch(
    command: list[str], log: Path, stop_when: Callable[[], bool], *, alone: bool = False
) -> float:
    """Run `command`, and return the highest peak memory of its workers, in MiB.

    `alone` says that there is one worker, which runs in the command's own process.
    """
    peak, stopping = 0.0, False
    with log.open("w") as output:
        driver = psutil.Popen(command, stdout=output, stderr=output)
    try:
        while driver.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                for worker in [driver] if alone else driver.children(recursive=True):
                    peak = max(peak, peak_mib(Path(f"/proc/{worker.pid}/status").read_text()))
            if not stopping and stop_when():
                driver.terminate()
                stopping = True
            time.sleep(0.1)
    finally:
        if driver.poll() is None:
            driver.kill()
    if driver.returncode and not stopping:
        sys.exit(log.read_text())
    return peak


def logged_steps(run: Path) -> list[dict[str, float]]:
    metrics = run / "metrics.jsonl"
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def measure(
    strategy: str, model: str, workers: int, *, exact: bool
) -> tuple[float, float, dict[str, float]]:
    """Return the peak memory before and after resuming, and the last step's metrics."""
    with tempfile.TemporaryDirectory() as scratch:
        data, run, log = (Path(scratch, name) for name in ("data.jsonl", "run", "log"))
        generator = random.Random(0)
        rows = [{"text": " ".join(generator.choices(WORDS, k=31))} for _ in range(99)]
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = {
            "model": model,
            "train-data": data,
            "output-dir": run,
            "task": "causal-lm",
            "device": "cpu",
            "precision": "fp32",
            "workers": workers,
            "strategy": strategy,
            # Two short micro-batches a worker, so that gradients accumulate.
            "global-batch-size": 2 * workers,
            "micro-batch-tokens": 32,
            "max-length": 32,
            "max-steps": STEPS,
            "save-steps": 1,
            "keep-checkpoints": 1,
        }
        command = [str(Path(sys.executable).with_name("isotrain")), "train"]
        command += [f"--{name}={value}" for name, value in options.items()] + ["--exact"] * exact

        first = watch(command, log, stop_when=lambda: "Training on" in log.read_text())
        if not 0 < len(logged_steps(run)) < STEPS:
            sys.exit(f"SIGTERM did not stop the run part way through:\n{log.read_text()}")
        resumed = watch(command, log, stop_when=lambda: False)
        return first, resumed, logged_steps(run)[STEPS - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("strategies", nargs="*", default=list(STRATEGIES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--exact", action="store_true", help="name ddp or fsdp with it")
    arguments = parser.parse_args()
    if arguments.workers < 2:
        parser.error("--workers must be 2 or more: a single worker can't shard anything.")

    idle = peak_mib(subprocess.check_output([sys.executable, "-c", IDLE], text=True))
    print(f"{arguments.model} on {arguments.workers} workers; MiB above an idle {idle:.0f} MiB\n")
    print(f"| Strategy | First run | Resumed | Of {arguments.strategies[0]} | Loss | Norm |")
    print("|---|--:|--:|--:|--:|--:|")
    baseline = None
    for strategy in arguments.strategies:
        first, resumed, last = measure(
            strategy, arguments.model, arguments.workers, exact=arguments.exact
        )
        peak = max(first, resumed) - idle
        baseline = baseline or peak
        print(
            f"| `{strategy}` | {first - idle:.0f} | {resumed - idle:.0f} | {peak / baseline:.0%} "
            f"| {last['loss']:.6f} | {last['grad_norm']:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
