"""What the training benchmarks train: a model, a batch size and a seeded sample of public data."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice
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
    """How many steps are timed."""
    sweep_steps: int
    """The same, for the sweep that tunes the peer and for comparisons between layouts."""
    micro_batches: tuple[int, ...]
    """The numbers of forward passes per step that the sweep tries for the peer."""
    warm_up: int = 1
    """How many steps run before the timed ones."""

    def write(self, data: Path, path: Path, steps: int) -> dict[str, Any]:
        """Write enough rows for an epoch of `steps` steps, and return the training options.

        The first steps are not timed, so the run continues as many into the second epoch. That
        way, a sampler that puts the longest rows first is still timed on its longest rows.
        """
        rows = self.read(data)
        random.Random(0).shuffle(rows)
        # Language modelling cuts the text into equal blocks, so it only needs enough rows.
        per_example = 3 * self.max_length // 128 if self.task == "causal-lm" else 1
        rows = list(islice(cycle(rows), steps * self.batch * per_example))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        return {
            "model": self.model,
            "task": self.task,
            "train_data": str(path),
            "global_batch_size": self.batch,
            "max_length": self.max_length,
            "max_steps": steps + self.warm_up,
            "warm_up": self.warm_up,
        }


_ON_A_CPU = {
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
_ON_A_GPU = {
    "banking": replace(
        _ON_A_CPU["banking"], steps=60, sweep_steps=30, micro_batches=(1,), warm_up=10
    ),
    "mixed": replace(
        _ON_A_CPU["mixed"],
        title="BERT-base, mixed lengths",
        model="google-bert/bert-base-uncased",
        batch=128,
        max_length=512,
        steps=30,
        sweep_steps=10,
        micro_batches=(1, 2),
        warm_up=4,
    ),
    "sft": replace(
        _ON_A_CPU["sft"],
        title="SmolLM2-1.7B, GSM8K",
        model="HuggingFaceTB/SmolLM2-1.7B",
        steps=12,
        sweep_steps=5,
        micro_batches=(1, 2),
        warm_up=2,
    ),
    "blocks": replace(
        _ON_A_CPU["blocks"],
        title="GPT-2, blocks of 1,024",
        model="openai-community/gpt2",
        batch=32,
        max_length=1024,
        steps=15,
        sweep_steps=5,
        micro_batches=(1,),
        warm_up=2,
    ),
}
WORKS = {"cpu": _ON_A_CPU, "cuda": _ON_A_GPU}
