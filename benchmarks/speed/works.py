"""The rows of the benchmark: a model, a batch size and a seeded sample of public data."""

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
    sweep_steps: int
    """Both on a CPU. A GPU does `GPU_FACTOR` times as many."""
    micro_batches: tuple[int, ...]
    """The counts of forward passes in a step that the peer's sweep tries."""

    def write(self, data: Path, path: Path, steps: int) -> dict[str, Any]:
        """Write enough rows for one epoch of `steps`, and return what any trainer must know.

        The first step only warms up. One more follows the epoch in its place, so that a sampler
        that starts with the longest rows is still timed on all of them.
        """
        rows = self.read(data)
        random.Random(0).shuffle(rows)
        # Documents are cut into blocks, all equally full, so there the count need not be exact.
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
