"""What a task adds so that `isotrain predict` can use its models."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from isotrain.config.commands import Generation
from isotrain.config.options import flag
from isotrain.data.cache import Example, Tally
from isotrain.data.table import Rows
from isotrain.errors import InputError
from isotrain.workloads.text.tasks.base import Task


@dataclass(frozen=True)
class Inputs:
    """Rows encoded for prediction. A long row may become several examples."""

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

    @abstractmethod
    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        """Give a result for each example. It must not depend on the other examples."""

    def answers(self, rows: Rows, results: list[list[Any]]) -> list[dict[str, Any]]:
        """Make each row's output columns from the results of its examples."""
        return [only for (only,) in results]
