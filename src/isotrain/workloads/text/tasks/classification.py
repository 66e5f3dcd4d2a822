"""Predict one class for each text or pair of texts."""

from functools import partial
from typing import Any

from torch import Tensor

from isotrain.config.recipe import Recipe
from isotrain.data.cache import Example
from isotrain.data.table import Table
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import Batch, logits_of
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.label_sets import advice_on_sets
from isotrain.workloads.text.tasks.sequence import SequenceTask, label_column
from isotrain.workloads.text.tasks.single_label import SingleLabelTask


class Classification(SingleLabelTask, SequenceTask):
    name = "classification"
    label_dtype = "<i4"

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        return label_column(guesser, config) is not None

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        classifies = any("SequenceClassification" in a for a in config.architectures or [])
        return classifies and config.problem_type != "multi_label_classification"

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        notices = super().scan_data(table, recipe)
        return notices if recipe.task else [*advice_on_sets(self._counts, "class"), *notices]

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        return partial(self.encode_labelled, read_label=self.label_reader(training=training))

    def batch_logits(self, model: Any, batch: Batch) -> Tensor:
        return logits_of(model, batch)

    def example_logits(self, model: Any, examples: list[Example]) -> Tensor:
        return self.logits(model, examples)
