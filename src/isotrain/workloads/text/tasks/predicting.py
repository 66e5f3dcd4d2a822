"""What a task adds to support `isotrain predict`, and the code that calls it on a chunk of rows."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from isotrain.config.commands import Generation
from isotrain.config.options import flag
from isotrain.data.cache import Example, Tally
from isotrain.data.table import Rows
from isotrain.engine.plan import Budget, make_micro_batches
from isotrain.engine.seeds import derive
from isotrain.errors import InputError
from isotrain.system.memory import is_out_of_memory
from isotrain.workloads.text.tasks.base import Task


@dataclass(frozen=True)
class Inputs:
    """Rows encoded for prediction. A long row may become several examples, and a row none."""

    examples: list[Example]
    rows: list[int]
    """For each example, the index of the row that it came from."""
    tally: Tally


class PredictingTask(Task):
    generated_columns: ClassVar[tuple[str, ...]] = ()
    """The output columns that hold text which the model wrote."""

    @property
    @abstractmethod
    def output_types(self) -> dict[str, pa.DataType]:
        """The columns that prediction adds to each row."""

    def resolve_generation(self, generation: Generation) -> Generation:
        """Check the generation settings, and fill in their defaults."""
        if given := sorted(generation.model_fields_set - {"seed"}):
            raise InputError(
                f"{flag(given[0])} is for models that generate text, and this one is for "
                f"{self.name}. Drop the option."
            )
        return generation

    @abstractmethod
    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs: ...

    def inputs_from_texts(self, texts: list[str], places: list[str]) -> Inputs:
        encoded = list(self.encode_texts(texts, places))
        examples: list[Example] = [{"input_ids": ids} for ids, _ in encoded]
        return self.one_example_each(examples, [length for _, length in encoded], places)

    def one_example_each(
        self, examples: list[Example], lengths: list[int], places: list[str]
    ) -> Inputs:
        """`lengths` are those before the cut, to which --overlong applies."""
        tally = Tally()
        for length, place in zip(lengths, places, strict=True):
            if length > self.settings.max_length:
                self.keep_long_row(length, place, tally)
        return Inputs(examples, list(range(len(examples))), tally)

    def length_of(self, example: Example) -> int:
        """The cost of one of `encode_inputs`' examples, in tokens."""
        return len(example["input_ids"])

    @abstractmethod
    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        """Give a result for each example. It must not depend on the other examples."""

    def answers(self, rows: Rows, results: list[list[Any]]) -> list[dict[str, Any]]:
        """Make each row's output columns from the results of its examples."""
        return [only for (only,) in results]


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
        seeds = [derive(self.generation.seed, "sample", chunk.first_row + r) for r in inputs.rows]
        with torch.inference_mode():
            results = self._infer(inputs.examples, seeds)

        by_row: list[list[Any]] = [[] for _ in range(len(chunk.rows))]
        for example, row in enumerate(inputs.rows):
            by_row[row].append(results[example])
        answers = self.task.answers(chunk.rows, by_row)
        columns = {name: [answer[name] for answer in answers] for name in self.task.output_types}
        return Answers(columns, inputs.tally)

    def _infer(self, examples: list[Example], seeds: list[int]) -> dict[int, Any]:
        """Each example's result. If a batch runs out of memory, the rest get half its tokens.

        The next chunk has the whole budget again, so that its batches don't depend on which
        chunks this worker had before.
        """
        room_to_answer = self.generation.max_new_tokens or 0
        lengths = np.array([self.task.length_of(each) + room_to_answer for each in examples])
        results: dict[int, Any] = {}
        budget = self.budget
        while len(results) < len(examples):
            waiting = np.array([i for i in range(len(examples)) if i not in results])
            for batch in make_micro_batches(waiting, lengths[waiting], budget):
                picked = batch.rows.tolist()
                given = [examples[i] for i in picked], [seeds[i] for i in picked]
                try:
                    inferred = self.task.infer(self.model, *given, self.generation)
                except (MemoryError, RuntimeError) as error:
                    if len(picked) == 1 or not is_out_of_memory(error):
                        raise
                    # Try again outside this block: until it ends, the error holds the tensors.
                    budget = Budget(len(picked) * int(lengths[picked].max()) // 2)
                    break
                results.update(zip(picked, inferred, strict=True))
        return results
