"""Compare `isotrain plan` with the measured peak memory of CPU runs. Linux only.

    python -m benchmarks.plan_accuracy --data FOLDER [CASE ...]

FOLDER is the data folder of `make bench`. Each case trains for two steps in a new process. The
measurement is the largest worker's peak resident memory (VmHWM), and nothing is subtracted.
"""

import argparse
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import isotrain
from benchmarks.sharding_memory import watch

MINILM = {"model": "sentence-transformers/all-MiniLM-L6-v2", "train-data": "banking77/train.csv"}
GPT2 = {"model": "openai-community/gpt2", "train-data": "wikitext2/valid.txt", "max-length": 256}
GPT2 |= {"global-batch-size": 4}
SMOL = {"model": "HuggingFaceTB/SmolLM2-135M", "train-data": "gsm8k/train.jsonl"}
SMOL |= {"global-batch-size": 4}
LORA, RECOMPUTE = {"lora-rank": 16}, {"gradient-checkpointing": True}

CASES = {
    "minilm": MINILM,
    "minilm-ddp": MINILM | {"workers": 2},
    "minilm-zero1": MINILM | {"workers": 2, "strategy": "zero1"},
    "minilm-zero2": MINILM | {"workers": 2, "strategy": "zero2"},
    "minilm-zero3": MINILM | {"workers": 2, "strategy": "zero3"},
    "minilm-long": MINILM | {"train-data": "sst5/dev.csv", "global-batch-size": 128},
    "gpt2": GPT2,
    "gpt2-fsdp": GPT2 | {"workers": 2, "strategy": "fsdp"},
    "smol": SMOL,
    "smol-saving": SMOL | {"save-steps": 1},
    "smol-recompute": SMOL | RECOMPUTE,
    "smol-lora": SMOL | LORA,
    "smol-lora-recompute": SMOL | LORA | RECOMPUTE,
    "smol-nf4": SMOL | LORA | {"quantize": "nf4"},
    "smol-ddp": SMOL | {"workers": 2},
    "smol-fsdp": SMOL | {"workers": 2, "strategy": "fsdp"},
    "smol-lora-fsdp": SMOL | LORA | {"workers": 2, "strategy": "fsdp"},
}


def measure(options: Mapping[str, object]) -> float:
    """Train, and return the bytes that the largest worker took."""
    flags = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "isotrain", "train", *flags, f"--output-dir={scratch}/run"]
        alone = options.get("workers", 1) == 1
        return 2**20 * watch(command, Path(scratch, "log"), lambda: False, alone=alone)


def plan(options: Mapping[str, object]) -> isotrain.PlanResult:
    return isotrain.plan(**{name.replace("-", "_"): value for name, value in options.items()})


def options_of(case: str, data: Path) -> dict[str, object]:
    rows = data / str(CASES[case]["train-data"])
    return {"device": "cpu", "max-steps": 2, "quiet": True, **CASES[case], "train-data": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"There is no case {unknown.pop()}. Choose from {', '.join(CASES)}.")

    print(
        "| Case | Tokens in a pass | Planned, MiB | Measured, MiB | Error |\n|---|--:|--:|--:|--:|"
    )
    for name in arguments.cases:
        options = options_of(name, arguments.data)
        result, measured = plan(options), measure(options)
        planned = result.peak_bytes
        print(
            f"| `{name}` | {result.pass_tokens:,} | {planned / 2**20:,.0f} "
            f"| {measured / 2**20:,.0f} | {planned / measured - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
