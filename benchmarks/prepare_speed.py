"""Time `isotrain prepare` beside its tokenizer, on one core and two, and measure its memory.

    python benchmarks/prepare_speed.py [--data FOLDER_OF_TEXT_FILES]

The input is one file of zstd JSON Lines, which is the hardest to share between cores. `prepare`
is timed as a whole command, and without its start-up, which is its time on one row. The ratios
are medians over the rounds. It needs Linux, to pin cores.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import numpy as np
import psutil

# Only the call is timed: the texts are in memory, and nothing is done with the tokens.
TOKENIZER_ALONE = """
import itertools, json, sys, time, fsspec, transformers
tokenizer, seconds = transformers.AutoTokenizer.from_pretrained(sys.argv[1]), [0, 0]
backend = tokenizer.backend_tokenizer
calls = [lambda texts: tokenizer(texts, verbose=False), backend.encode_batch_fast]
size, limit = 0, int(sys.argv[3])
with fsspec.open(sys.argv[2], compression="zstd") as file:
    while size < limit and (lines := list(itertools.islice(file, 1000))):
        texts, size = [json.loads(line)["text"] for line in lines], size + sum(map(len, lines))
        for number, call in enumerate(calls):
            started = time.perf_counter()
            call(texts)
            seconds[number] += time.perf_counter() - started
print(*(size / 1e6 / each for each in seconds))
"""


def sentences(data):
    if data:
        files = sorted(file for file in data.rglob("*") if file.is_file())
        lines = (line for file in files for line in file.read_text(errors="replace").splitlines())
        return [line for line in lines if line.strip()]
    generator = np.random.default_rng(0)
    syllables = [a + b for a in ["", *"bcdfghlmnprstvw"] for b in ["a", "e", "in", "o", "er", "u"]]
    words = ["".join(generator.choice(syllables, 1 + n % 3)) for n in range(30_000)]
    ranks = generator.zipf(1.2, (40_000, 18)) % len(words)
    return [" ".join(words[rank] for rank in row).capitalize() + "." for row in ranks]


def write_input(path, megabytes, lines):
    """Documents of a few thousand characters, as on the web."""
    generator, size = random.Random(0), 0
    most = 2 * max(1, round(3000 / statistics.fmean(map(len, lines))))
    with fsspec.open(path, "wb", compression="zstd") as file:
        while size < megabytes * 1e6:
            text = "\n".join(generator.choices(lines, k=generator.randint(1, most)))
            row = json.dumps({"text": text, "url": f"https://example.org/{size}"}) + "\n"
            size += file.write(row.encode())
    return path


def start(command, cores):
    pinned = sorted(os.sched_getaffinity(0))[:cores]
    return psutil.Popen(
        [sys.executable, *map(str, command)],
        stdout=subprocess.PIPE,
        env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
        preexec_fn=lambda: os.sched_setaffinity(0, pinned),
    )


def tokenizer_rates(tokenizer, path, megabytes):
    process = start(["-c", TOKENIZER_ALONE, tokenizer, path, int(megabytes * 1e6)], cores=1)
    return [float(rate) for rate in process.communicate()[0].split()]


def prepare(tokenizer, path, cores, watch_memory=False):
    """Return the seconds, and the peak of the summed proportional memory of all processes.

    Watching the memory takes CPU time, which only a run on all cores would lose.
    """
    output, peak, started = path.with_name("corpus"), 0, time.perf_counter()
    options = ["--tokenizer", tokenizer, "--train-data", path, "--output", output, "--quiet"]
    process = start(["-m", "isotrain", "prepare", *options, "--workers", cores], cores)
    while True:
        with contextlib.suppress(psutil.TimeoutExpired):
            status = process.wait(timeout=1 if watch_memory else None)
            break
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"prepare exited with status {status}.")
    shutil.rmtree(output)
    return seconds, peak / 2**20


def timed_round(tokenizer, path, megabytes, one_row):
    """Return the three ratios for the whole command, and for the time after its start-up."""
    usual, bare = tokenizer_rates(tokenizer, path, min(megabytes, 20))
    whole, start_up = (
        np.array([prepare(tokenizer, source, cores)[0] for cores in (1, 2)])
        for source in (path, one_row)
    )
    print(
        f"tokenizer(texts) {usual:.2f} MB/s, encode_batch_fast {bare:.2f} MB/s. prepare on one "
        f"core and two: {whole.round(1)} s, of which start-up {start_up.round(1)} s",
        flush=True,
    )
    rates = megabytes / whole, megabytes / (whole - start_up)
    return [[one / usual, one / bare, two / one] for one, two in rates]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="A folder of text. Default: made-up words.")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--megabytes", type=float, default=200, help="The input that is timed.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", type=float, nargs="*", default=[100, 1000], metavar="MB")
    options = parser.parse_args()
    lines, size, tokenizer = sentences(options.data), options.megabytes, options.tokenizer
    with tempfile.TemporaryDirectory() as folder:
        path = write_input(Path(folder) / "rows.jsonl.zst", size, lines)
        one_row = write_input(Path(folder) / "row.jsonl.zst", 1e-6, lines)
        ratios = [timed_round(tokenizer, path, size, one_row) for _ in range(options.rounds)]
        if ratios:
            for title, (usual, bare, scaling) in zip(
                ["The whole command", "Without start-up"], np.median(ratios, axis=0), strict=True
            ):
                print(
                    f"{title}: on one core {usual:.0%} of tokenizer(texts) and {bare:.0%} of "
                    f"encode_batch_fast, and on two cores {scaling:.2f} times that.",
                    flush=True,
                )
        for megabytes in options.memory:
            write_input(path, megabytes, lines)
            _, peak = prepare(tokenizer, path, cores=2, watch_memory=True)
            print(
                f"{megabytes:,.0f} MB ({path.stat().st_size / 1e6:,.0f} compressed) on two cores: "
                f"peak {peak:,.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
