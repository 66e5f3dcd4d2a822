"""What a task adds to support `isotrain predict`, and the code that calls it on a chunk of rows."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from isotrain.config.commands import Generation
from isotrain.config.options import flag
from isotrain.data.cache import Example, Tally
from isotrain.data.table import Rows, Table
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
    has_answers: ClassVar[bool] = False
    """True if `references` gives what `evaluate --generate` needs."""

    @property
    @abstractmethod
    def output_types(self) -> dict[str, pa.DataType]:
        """The columns that prediction adds to each row."""

    @property
    def ranking_types(self) -> dict[str, pa.DataType]:
        """The further columns of --top-k, for a task that gives each row a score for each class."""
        return {}

    def added_types(self, generation: Generation) -> dict[str, pa.DataType]:
        return self.output_types | (self.ranking_types if generation.top_k else {})

    def resolve_generation(self, generation: Generation) -> Generation:
        """Check the generation settings, and fill in their defaults."""
        if self.generated_columns:
            if generation.top_k and not generation.temperature:
                raise InputError("--top-k has no effect without sampling. Add --temperature.")
            return generation
        usable = {"seed", "top_k"} if self.ranking_types else {"seed"}
        if given := sorted(generation.model_fields_set - usable):
            classes = " or give each row a class" * (given[0] == "top_k")
            raise InputError(
                f"{flag(given[0])} is for models that generate text{classes}, and this one is for "
                f"{self.name}. Drop the option."
            )
        return generation

    def references(self, table: Table, rows: Rows) -> list[str | None]:
        """For some `rows` of `table`, the answers to score generated texts against. None skips."""
        return [None] * len(rows)

    def expect_generation(self) -> None:
        """Called when `evaluate --generate` will write the answers, so that `loss` need not."""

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
        """Make each row's output columns from the results of its examples. Any other is blank."""
        return [only for (only,) in results]


@dataclass(frozen=True)
class Chunk:
    """Rows for one worker. The size is fixed, so the batches don't depend on the worker count."""

    numbers: Sequence[int]
    """Each row's position in the data."""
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
        seeds = [derive(self.generation.seed, "sample", chunk.numbers[r]) for r in inputs.rows]
        with torch.inference_mode():
            results = self._infer(inputs.examples, seeds)

        by_row: list[list[Any]] = [[] for _ in range(len(chunk.rows))]
        for example, row in enumerate(inputs.rows):
            by_row[row].append(results[example])
        answers = self.task.answers(chunk.rows, by_row)
        names = self.task.added_types(self.generation)
        columns = {name: [answer.get(name) for answer in answers] for name in names}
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
