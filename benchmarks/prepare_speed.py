"""Time `isotrain prepare` beside its tokenizer, on one core and two, and measure its memory.

    python benchmarks/prepare_speed.py [--data FOLDER_OF_TEXT_FILES]

The input is ONE file of zstd JSON Lines, which is the hardest to share between cores. The times
of `prepare` are those of the whole command, start-up included. It needs Linux, to pin cores.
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


def prepare(tokenizer, path, cores):
    """Return the seconds, and the peak of the summed proportional memory of all processes."""
    output, peak, started = path.with_name("corpus"), 0, time.perf_counter()
    options = ["--tokenizer", tokenizer, "--train-data", path, "--output", output, "--quiet"]
    process = start(["-m", "isotrain", "prepare", *options, "--workers", cores], cores)
    while True:
        with contextlib.suppress(psutil.TimeoutExpired):
            status = process.wait(timeout=1)
            break
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"prepare exited with status {status}.")
    shutil.rmtree(output)
    return seconds, peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="A folder of text. Default: made-up words.")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--megabytes", type=float, default=200, help="The input that is timed.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--memory", type=float, nargs="*", default=[100, 1000], metavar="MB")
    options = parser.parse_args()
    lines, size, tokenizer = sentences(options.data), options.megabytes, options.tokenizer
    with tempfile.TemporaryDirectory() as folder:
        path = write_input(Path(folder) / "rows.jsonl.zst", size, lines)
        ratios = []
        for _ in range(options.rounds):
            usual, bare = tokenizer_rates(tokenizer, path, min(size, 20))
            one, two = (size / prepare(tokenizer, path, cores)[0] for cores in (1, 2))
            ratios.append([one / usual, one / bare, two / one])
            print(
                f"MB/s: tokenizer(texts) {usual:.2f}, encode_batch_fast {bare:.2f}, "
                f"prepare on one core {one:.2f} and on two {two:.2f}",
                flush=True,
            )
        if ratios:
            usual, bare, scaling = np.median(ratios, axis=0)
            print(f"One core: {usual:.0%} of tokenizer(texts), {bare:.0%} of encode_batch_fast.")
            print(f"Two cores: {scaling:.2f} times one core.", flush=True)
        for megabytes in options.memory:
            seconds, peak = prepare(tokenizer, write_input(path, megabytes, lines), cores=2)
            print(
                f"{megabytes:,.0f} MB ({path.stat().st_size / 1e6:,.0f} compressed) on two cores: "
                f"peak {peak:,.0f} MiB, {megabytes / seconds:.2f} MB/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
