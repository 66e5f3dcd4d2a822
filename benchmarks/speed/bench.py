"""One run of the benchmarks: its settings, and the models and rows that the programs are given."""

import json
import math
import random
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.speed import figures, random_models, works
from benchmarks.speed.corpora import Rows
from benchmarks.speed.running import FailedError, Measured, Program, take_turns
from benchmarks.speed.works import Work
from isotrain.workers.machine import Hardware


@dataclass
class Bench:
    hardware: Hardware
    scratch: Path
    data: Path | None
    """The folder of public data. Without it, the rows and the weights are random."""
    rounds: int | None = None
    """Replaces each benchmark's own number of rounds."""
    steps_only: bool = False
    """Import the libraries once for all runs, and save no models."""
    all_peers: bool = False
    deadline: float = math.inf
    tuned: dict[str, Any] = field(default_factory=dict)
    """The outcome of each work's sweep, by the work's title."""
    _best_rate: float = 0

    @property
    def device(self) -> str:
        return self.hardware.device_type

    @property
    def precision(self) -> str:
        """isotrain's default, which the peers are given too."""
        return "bf16" if self.hardware.supports_bf16 else "fp32"

    @cached_property
    def works(self) -> dict[str, Work]:
        if self.device == "cuda":
            return works.on_a_gpu(self.hardware.memory_bytes)
        return works.ON_A_CPU if self.data else works.tiny()

    @property
    def most_workers(self) -> int:
        return torch.cuda.device_count() if self.device == "cuda" else 2

    def matmul_rate(self) -> float:
        """Measure it again and return the best so far, so that a slow spell flatters no share."""
        size = 8192 if self.device == "cuda" else 2048 if self.data else 256
        rate = figures.matmul_rate(size, self.device, self.precision)
        self._best_rate = max(self._best_rate, rate)
        return self._best_rate

    def compare(self, programs: list[Program], rounds: int) -> list[list[Measured]]:
        """Each program's measurements, from rounds in which they alternate."""
        orders = [1, -1] * (self.rounds or rounds)  # No program should always be the first.
        results = [
            take_turns(programs[::order], self.deadline)[::order]
            for order in orders[: self.rounds or rounds]
        ]
        return [[each for trials in own for each in trials] for own in zip(*results, strict=True)]

    def request(self, work: Work, steps: int | None = None) -> dict[str, Any]:
        """Write enough rows for an epoch of `steps` steps, and return what both sides are told.

        The first steps are not timed, so the run continues as many into the second epoch. That
        way, a sampler that puts the longest rows first is still timed on its longest rows.
        """
        steps = steps or work.steps
        # Language modelling cuts the text into equal blocks, so it only needs enough rows.
        blocks = work.task == "causal-lm"
        rows = self.rows(work, steps * work.batch * (work.max_length // 48 + 1 if blocks else 1))
        return {
            "options": {
                "model": self.model(work),
                "task": work.task,
                "train_data": self.write(self._in_whole_blocks(work, rows) if blocks else rows),
                "global_batch_size": work.batch,
                "max_length": work.max_length,
                "max_steps": steps + work.warm_up,
                "device": self.device,
                "precision": self.precision,
            },
            "warm_up": work.warm_up,
            "steps_only": self.steps_only,
        }

    def require_data(self, work: Work) -> None:
        if self.data and not (self.data / work.corpus.file).is_file():
            raise FailedError(f"{self.data} has no {work.corpus.file}; see docs/performance.md.")

    def rows(self, work: Work, count: int) -> Rows:
        if self.data is None:
            return work.corpus.invent(count, random_models.words_of(work))
        rows = work.corpus.read(self.data / work.corpus.file)
        random.Random(0).shuffle(rows)
        return list(islice(cycle(rows), count))

    def _in_whole_blocks(self, work: Work, rows: Rows) -> Rows:
        """Fill the last block with one-token rows. Peers would drop a short one."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model(work))
        texts = [row["text"] for row in rows]
        documents = tokenizer(texts, verbose=False)["input_ids"]
        missing = -sum(len(ids) + 1 for ids in documents) % work.max_length
        # Each row also gets an end token. Both sides drop a single token that is left over.
        texts += [tokenizer.decode(documents[0][:1])] * ((missing + 1) // 2)
        return [{"text": text} for text in texts]

    def write(self, rows: Rows) -> str:
        path = self.scratch / f"rows-{len(list(self.scratch.iterdir()))}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        return str(path)

    def model(self, work: Work) -> str:
        """The folder of the work's model, which is downloaded or built first."""
        if self.data is not None:
            from huggingface_hub import snapshot_download

            files = ["*.json", "*.txt", "model.safetensors"]
            return snapshot_download(work.model.name, allow_patterns=files)
        if not (folder := self.scratch / work.model.title).exists():
            random_models.save_random_model(work, folder, self.device)
        return str(folder)
