"""Measure whether a prepared corpus's size changes the time to step 1 or the memory. Linux only.

    python benchmarks/corpus_scale.py [--tokens 10000000 1000000000] [--rounds 4]

It writes a corpus of random tokens for each size (2 GB for a billion), and runs `isotrain train`
for 20 steps on each in turn, with an empty cache. Memory is the peak resident size, which includes
mapped files. Then it counts the pages that the workers of a step's plan need in one window.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer, models

from isotrain.corpus.manifest import MANIFEST, PAGE_TOKENS, Manifest, Shard, Vocabulary
from isotrain.data.cache import Tally
from isotrain.engine.order import RowOrder
from isotrain.engine.plan import Budget, Sharing, plan_step

VOCABULARY, BLOCK, SHARD_TOKENS = 1000, 256, 30_000_000


def write_model(folder: Path) -> Vocabulary:
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w1"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0")
    tokenizer.save_pretrained(folder)
    size = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": BLOCK}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2Config(**size, **tokens).save_pretrained(folder)
    return Vocabulary.of(tokenizer, "words")


def write_corpus(folder: Path, tokens: int, vocabulary: Vocabulary) -> None:
    folder.mkdir()
    generator, shards = np.random.default_rng(0), []
    for start in range(0, tokens, SHARD_TOKENS):
        ids = generator.integers(VOCABULARY, size=min(SHARD_TOKENS, tokens - start), dtype="<u2")
        ids.tofile(folder / (name := f"{len(shards):05}.bin"))
        pages = [zlib.crc32(ids[at : at + PAGE_TOKENS]) for at in range(0, len(ids), PAGE_TOKENS)]
        shards.append(Shard(name=name, tokens=len(ids), checksums=pages))
    manifest = Manifest(
        dtype="<u2",
        vocabulary=vocabulary,
        documents=tokens // VOCABULARY,
        highest_token=VOCABULARY - 1,
        tally=Tally(),
        shards=shards,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    os.sync()  # Or the first runs would share the disk with these writes.


def measure(model: Path, corpus: Path) -> tuple[float, float, float]:
    """Return the elapsed and the CPU seconds until step 1 is logged, and the peak memory in MiB."""
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary, "run")
        command = [sys.executable, "-m", "isotrain", "train", "--model", model, "--from-scratch"]
        command += ["--train-data", corpus, "--output-dir", run, "--max-length", str(BLOCK)]
        command += ["--max-steps", "20", "--threads-per-worker", "1", "--quiet"]
        variables = os.environ | {"ISOTRAIN_CACHE": f"{temporary}/cache"}
        log, began, first_step, peak = run / "metrics.jsonl", time.monotonic(), None, 0
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                # The peak that wait4 gives would include this process's own, from before exec.
                for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                    if line.startswith("VmHWM:"):
                        peak = int(line.split()[1])
                if first_step is None and log.exists() and '"loss"' in log.read_text():
                    ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:17]
                    cpu = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
                    first_step = time.monotonic() - began, cpu
                time.sleep(0.02)
    if process.returncode or first_step is None:
        sys.exit(f"The run on {corpus} failed.")
    return *first_step, peak / 1024


def share_of_spans(batch: int, workers: int, sharing: Sharing) -> float:
    """The share of a window's 256 spans that the average worker reads from."""
    order, spans = RowOrder(10**7, batch, 0, span_rows=1024), [set() for _ in range(workers)]
    lengths, budget = np.full(batch, 1024), Budget(4096, workers)
    for step in range(1, 257):
        plans = plan_step(order.draw(step), lengths, budget, workers, sharing)
        for own, passes in zip(spans, plans, strict=True):
            own.update(*(each.draw.rows // 1024 for each in passes))
    return statistics.mean(map(len, spans)) / 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[10**7, 10**9])
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, results = Path(temporary), {tokens: [] for tokens in options.tokens}
        vocabulary = write_model(folder / "model")
        for tokens in results:
            write_corpus(folder / str(tokens), tokens, vocabulary)
        for number in range(options.rounds):
            for tokens in sorted(results, reverse=bool(number % 2)):
                results[tokens].append(measure(folder / "model", folder / str(tokens)))
    print("| Tokens | Time to step 1 (median, range) | CPU time | Peak memory |\n|---|---|---|---|")
    for tokens, runs in results.items():
        seconds, cpu, memory = zip(*runs, strict=True)
        times = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        cpu, memory = statistics.median(cpu), statistics.median(memory)
        print(f"| {tokens:,} | {times} | {cpu:.1f} s | {memory:,.0f} MiB |")
    print("\n| Blocks a step | Workers | Spans for each | With `--exact` |\n|---|---|---|---|")
    for batch, workers in [(512, 64), (480, 8), (32, 4), (24, 3), (100, 6)]:
        cuts = Sharing(free_cut=True, packed=True), Sharing(exact=True, packed=True)
        shares = " | ".join(f"{share_of_spans(batch, workers, cut):.1%}" for cut in cuts)
        print(f"| {batch} | {workers} | {shares} |")


if __name__ == "__main__":
    main()
