"""Predict for a chunk of rows, in batches of rows of similar length."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from isotrain.config.commands import Generation
from isotrain.data.cache import Tally
from isotrain.data.table import Rows
from isotrain.engine.plan import Budget, make_micro_batches
from isotrain.engine.seeds import derive
from isotrain.workloads.text.tasks.predicting import PredictingTask


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows. The size is fixed, so the batches don't depend on the worker count."""

    first_row: int
    rows: Rows


@dataclass(frozen=True)
class Answers:
    columns: dict[str, list[Any]]
    tally: Tally


@dataclass(frozen=True)
class Predictor:
    task: PredictingTask
    model: Any
    generation: Generation
    budget: Budget

    def __call__(self, chunk: Chunk) -> Answers:
        inputs = self.task.encode_inputs(chunk.rows, self.generation)
        room_to_answer = self.generation.max_new_tokens or 0
        lengths = np.array([len(e["input_ids"]) + room_to_answer for e in inputs.examples])
        seeds = [derive(self.generation.seed, "sample", chunk.first_row + r) for r in inputs.rows]
        results: dict[int, Any] = {}
        with torch.inference_mode():
            for batch in make_micro_batches(np.arange(len(lengths)), lengths, self.budget):
                picked = batch.rows.tolist()
                examples = [inputs.examples[i] for i in picked]
                inferred = self.task.infer(
                    self.model, examples, [seeds[i] for i in picked], self.generation
                )
                results.update(zip(picked, inferred, strict=True))

        by_row: list[list[Any]] = [[] for _ in range(len(chunk.rows))]
        for example, row in enumerate(inputs.rows):
            by_row[row].append(results[example])
        answers = self.task.answers(chunk.rows, by_row)
        columns = {name: [answer[name] for answer in answers] for name in self.task.output_types}
        return Answers(columns, inputs.tally)
