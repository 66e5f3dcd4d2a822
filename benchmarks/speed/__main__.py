"""Measure isotrain's speed. Run this on an otherwise idle machine.

    python -m benchmarks.speed --data FOLDER [--device cuda] [ROW ...]

FOLDER holds banking77/train.csv and test.csv, wikitext2/wiki.test.raw and gsm8k/train.jsonl.
Each ROW names one benchmark. docs/performance.md describes them, and how to read the results.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed import against_peers, on_its_own
from benchmarks.speed.works import WORKS
from isotrain.workers.machine import describe_device, usable_cores

ROWS = {name: partial(against_peers.training, name=name) for name in WORKS["cpu"]} | {
    "predict": against_peers.prediction,
    "start-up": on_its_own.start_up,
    "scaling": on_its_own.scaling,
    "saving": on_its_own.saving,
    "exact": on_its_own.exact,
    "ray": on_its_own.ray,
    "optimisations": on_its_own.optimisations,
    "balance": on_its_own.balance,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all"
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--steps-only",
        action="store_true",
        help="import the libraries once for all runs, and save no models",
    )
    parser.add_argument(
        "--random-weights", action="store_true", help="download only configs and tokenizers"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(
            f"there is no benchmark called {unknown.pop()!r}; choose from {', '.join(ROWS)}"
        )
    import torch

    rate = against_peers.matmul_rate(arguments.device) / 1e9
    device = describe_device(torch.device(arguments.device))
    print(f"{device}, {usable_cores()} cores, {rate:,.0f} GFLOP/s in matrix products")
    print(
        f"Figures are medians of {arguments.rounds} round(s), with the range in brackets. The "
        "samples are short, so trust a lead only if its whole range exceeds this machine's noise. "
        "On the shared machine of docs/performance.md, that means above 1.33x."
    )
    with tempfile.TemporaryDirectory() as scratch:
        bench = against_peers.Bench(
            arguments.data,
            Path(scratch),
            arguments.device,
            arguments.rounds,
            arguments.steps_only,
            arguments.random_weights,
        )
        for name in arguments.rows or ROWS:
            ROWS[name](bench)


if __name__ == "__main__":
    main()
