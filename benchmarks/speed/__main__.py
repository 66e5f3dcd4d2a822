"""Measure isotrain's speed. Run this on an otherwise idle machine.

    python -m benchmarks.speed --data FOLDER [ROW ...]    real models and data, on the CPU
    python -m benchmarks.speed --device cuda [ROW ...]    random weights and rows, with no download
    python -m benchmarks.speed [ROW ...]                  the same at tiny sizes, on the CPU

FOLDER holds banking77/train.csv, wikitext2/wiki.test.raw and gsm8k/train.jsonl. The row
`dpo` needs chats/preferences.json too, and TRL. The `embedding` rows need xquad/train.jsonl.
Each ROW names one benchmark. docs/performance.md describes them, and how to read the results.
"""

import argparse
import math
import pkgutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import corpora
from benchmarks.speed.running import FailedError, OutOfTimeError, starting_fork_server
from isotrain.errors import InputError
from isotrain.workers.machine import describe_device, local_hardware, usable_cores

_WORKS = ["banking", "mixed", "sft", "blocks"]
ROWS = dict.fromkeys(_WORKS, "against_peers:training") | {
    "predict": "against_peers:prediction",
    "dpo": "preferences:against_trl",
    "embedding": "embeddings:against_sentence_transformers",
    "embedding-memory": "embeddings:memory_by_batch",
    "compile": "against_peers:compiled",
    "all-workers": "against_peers:on_all_workers",
    "scaling": "on_its_own:scaling",
    "start-up": "on_its_own:start_up",
    "ray": "on_its_own:ray",
    "balance": "on_its_own:balance",
    "exact": "on_its_own:exact",
    "saving": "on_its_own:saving",
    "noise": "on_its_own:noise",
}
_GPU_MINUTES = 9.5


def main() -> None:
    began, arguments = time.time(), _parse()
    sys.stdout.reconfigure(line_buffering=True)
    sys.modules["deepspeed"] = None  # Or saving a model would take seconds to import it.
    with starting_fork_server():
        import torch
        import transformers

        from benchmarks.speed.bench import Bench

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        hardware = local_hardware(arguments.device, workers_here=1)
    except InputError as error:
        sys.exit(str(error))
    on_gpu, real = arguments.device == "cuda", arguments.data is not None
    rows = arguments.rows or _default_rows(real, torch.cuda.device_count() if on_gpu else 0)
    minutes = _GPU_MINUTES if on_gpu and not real and not arguments.rows else math.inf
    print(
        f"{describe_device(torch.device(arguments.device))}, {usable_cores()} cores, "
        f"torch {torch.__version__}, transformers {transformers.__version__}."
    )
    if not real:
        print("The weights and the words are random, and the rows have the real data's lengths.")
    if not real and not on_gpu:
        print("These sizes are too small to say anything about speed. Give a data folder for that.")
    print("A figure from several rounds is their median, with the range in brackets.")

    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            hardware,
            Path(scratch),
            arguments.data,
            arguments.rounds,
            steps_only=arguments.steps_only or on_gpu or not real,
            all_peers=arguments.all_peers,
            deadline=began + 60 * minutes,
        )
        print(f"Matrix products run at {bench.matmul_rate() / 1e9:,.0f} GFLOP/s.")
        for position, name in enumerate(rows):
            print(f"\n## {name}, from minute {(time.time() - began) / 60:.1f}\n")
            measure = pkgutil.resolve_name(f"benchmarks.speed.{ROWS[name]}")
            try:
                measure(bench, name) if name in _WORKS else measure(bench)
            except FailedError as error:
                print(f"This benchmark failed:\n{error}")
                failed.append(name)
            except OutOfTimeError:
                print(f'Out of time. To measure the rest, add ROWS="{" ".join(rows[position:])}".')
                break
    print(f"\nEnded after {(time.time() - began) / 60:.1f} minutes.")
    sys.exit(f"These benchmarks failed: {', '.join(failed)}." if failed else 0)


def _default_rows(real: bool, gpus: int) -> list[str]:
    if gpus:
        return [*_WORKS, "predict", *["all-workers", "scaling"] * (gpus > 1), "compile"]
    if real:  # The two longest come last.
        return ["banking", "mixed", "scaling", "start-up", "ray", "balance", "blocks", "sft"]
    return [*_WORKS, "predict", "balance"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, help="default: one to three, by benchmark")
    parser.add_argument(
        "--steps-only",
        action="store_true",
        help="import the libraries once for all runs, and save no models",
    )
    parser.add_argument(
        "--all-peers",
        action="store_true",
        help="also compare with Trainer, SFTTrainer and pipeline on their defaults",
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(
            f"there is no benchmark called {unknown.pop()!r}; choose from {', '.join(ROWS)}"
        )
    for corpus in (corpora.BANKING, corpora.WIKITEXT, corpora.GSM8K) if arguments.data else ():
        if not (arguments.data / corpus.file).is_file():
            parser.error(f"{arguments.data} has no {corpus.file}; see docs/performance.md")
    return arguments


if __name__ == "__main__":
    main()
