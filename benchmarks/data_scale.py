"""Measure how the memory and time of data preparation grow with the number of rows. Linux only.

    python benchmarks/data_scale.py [ROWS ...]

For each number of rows, `isotrain train --max-steps 1` reads a CSV of generated rows, splits it,
tokenises it and trains one step. Memory is the peak of RssAnon, which excludes the memory-mapped
token cache.
"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MODEL = "google/bert_uncased_L-2_H-128_A-2"
WORDS = ["card", "payment", "is", "late", "why", "my", "account", "was", "closed", "today"]


def measure(rows: int, folder: Path) -> tuple[float, float, float]:
    """Return the peak memory in MiB, the elapsed seconds and the CPU seconds."""
    generator = random.Random(0)
    with (folder / "rows.csv").open("w") as file:
        file.write("text,label\n")
        for number in range(rows):
            words = generator.choices(WORDS, k=generator.randint(3, 12))
            file.write(f"{' '.join(words)} {number},{words[0]}\n")
    command = [sys.executable, "-m", "isotrain", "train", "--model", MODEL, "--quiet"]
    command += ["--train-data", "rows.csv", "--output-dir", "run", "--max-steps", "1"]
    command += ["--eval-fraction", str(1000 / rows), "--threads-per-worker", "1"]
    variables = os.environ | {"ISOTRAIN_CACHE": str(folder / "cache")}
    peak, before = 0, os.times()
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"RssAnon:\s+(\d+)", status))])
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    after = os.times()
    return peak / 1024, after.elapsed - before.elapsed, sum(after[2:4]) - sum(before[2:4])


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or [200_000, 2_000_000]):
        with tempfile.TemporaryDirectory() as temporary:
            memory, seconds, cpu = measure(count, Path(temporary))
        print(f"{count:>10,} rows: {memory:,.0f} MiB, {seconds:,.0f} s, {cpu:,.0f} s of CPU time")
