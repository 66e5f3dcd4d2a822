"""What the training benchmarks train: a model, a batch size and a seeded sample of public data."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Rows = list[dict[str, str]]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def banking(data: Path, name: str = "train.csv") -> Rows:
    with (data / "banking77" / name).open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def wikitext(data: Path) -> Rows:
    lines = (data / "wikitext2" / "wiki.test.raw").read_text("utf-8").splitlines()
    return [{"text": line.strip()} for line in lines if line.strip()]


def labelled_wikitext(data: Path) -> Rows:
    return [row | {"label": "abcd"[number % 4]} for number, row in enumerate(wikitext(data))]


def gsm8k(data: Path) -> Rows:
    rows = map(json.loads, (data / "gsm8k" / "train.jsonl").read_text("utf-8").splitlines())
    return [{"prompt": row["question"], "completion": row["answer"]} for row in rows]


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    task: str
    read: Callable[[Path], Rows]
    batch: int
    max_length: int
    steps: int
    """How many steps are timed on a CPU. A GPU does `GPU_FACTOR` times as many."""
    sweep_steps: int
    """The same, for the sweep that tunes the peer and for comparisons between layouts."""
    micro_batches: tuple[int, ...]
    """The numbers of forward passes per step that the sweep tries for the peer."""

    def write(self, data: Path, path: Path, steps: int) -> dict[str, Any]:
        """Write enough rows for an epoch of `steps` steps, and return the training options.

        The first step is not timed, so the run continues one step into the second epoch. That
        way, a sampler that puts the longest rows first is still timed on its longest rows.
        """
        rows = self.read(data)
        random.Random(0).shuffle(rows)
        # Language modelling cuts the text into equal blocks, so it only needs enough rows.
        rows = rows[: steps * self.batch * (3 if self.task == "causal-lm" else 1)]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        return {
            "model": self.model,
            "task": self.task,
            "train_data": str(path),
            "global_batch_size": self.batch,
            "max_length": self.max_length,
            "max_steps": steps + 1,
        }


GPU_FACTOR = 10
WORKS = {
    "banking": Work(
        "MiniLM-L6, Banking77", MINILM, "classification", banking, 32, 512, 30, 10, (1, 2, 4)
    ),
    "mixed": Work(
        "MiniLM-L6, mixed lengths",
        MINILM,
        "classification",
        labelled_wikitext,
        32,
        256,
        4,
        2,
        (2, 4, 8),
    ),
    "sft": Work(
        "SmolLM2-135M, GSM8K",
        "HuggingFaceTB/SmolLM2-135M",
        "sft",
        gsm8k,
        16,
        1024,
        1,
        1,
        (4, 8, 16),
    ),
    "blocks": Work(
        "distilgpt2, blocks of 128",
        "distilbert/distilgpt2",
        "causal-lm",
        wikitext,
        16,
        128,
        1,
        1,
        (1, 2, 4),
    ),
}
