"""Predict one number for each text or pair of texts."""

import re
import statistics
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Example, Tally
from isotrain.data.table import Rows, Table
from isotrain.data.tokens import Tokens
from isotrain.data.values import NumberReader, is_blank, looks_like_number
from isotrain.data.views import BATCH_ROWS
from isotrain.engine.evaluation import Evaluation
from isotrain.errors import InputError
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import Batch, logits_of
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.label_sets import advice_on_sets
from isotrain.workloads.text.tasks.labels import value_key
from isotrain.workloads.text.tasks.mistakes import Mistakes, Scored
from isotrain.workloads.text.tasks.relabelling import set_one_output
from isotrain.workloads.text.tasks.sequence import SequenceTask, label_column

_FRACTION = re.compile(r"[.,]\d*[1-9]")
_MOST_OBVIOUS_CLASSES = 20
_LARGE_TARGET = 100
_ROWS_FOR_MEAN = 4096


class Regression(SequenceTask):
    name = "regression"
    higher_is_better: ClassVar = {"loss": False, "rmse": False, "pearson": True, "spearman": True}
    label_dtype = "<f4"

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        column = label_column(guesser, config)
        if column is None:
            return False
        # Read the whole column, because a file that is sorted by label starts with only one value.
        distinct: set[str] = set()
        count = words = 0
        for rows in guesser.table.batches_of([column], BATCH_ROWS):
            values = [value for value in rows.columns[column] if not is_blank(value)]
            numbers = [str(value) for value in values if looks_like_number(value)]
            count, words = count + len(values), words + len(values) - len(numbers)
            if words > count / 10:
                return False
            if any(map(_FRACTION.search, numbers)):
                return True
            distinct.update(map(value_key, numbers) if len(distinct) < 10_000 else ())
        if len(distinct) > max(_MOST_OBVIOUS_CLASSES, min(count / 5, 5_000)):
            raise InputError(
                f"{column!r} in {guesser.table.name} holds many different whole numbers, which "
                "could be classes or amounts. Set --task to classification or regression."
            )
        return False

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        classifies = any("SequenceClassification" in a for a in config.architectures or [])
        return classifies and config.num_labels == 1

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        self.head_change = set_one_output(self.config, self.auto_class)
        self.config.problem_type = "regression"
        first = next(table.batches(BATCH_ROWS)).columns["label"]
        return [] if recipe.task else advice_on_sets(first, "number")

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        numbers = NumberReader(decimal)
        for rows in table.batches(BATCH_ROWS):
            for value in rows.columns["label"]:
                if not is_blank(value):
                    numbers.observe(value)
        return partial(self._encode, numbers=numbers)

    def _encode(self, rows: Rows, numbers: NumberReader) -> Encoded:
        large = f"with a label beyond ±{_LARGE_TARGET}, which is learnt slowly unless rescaled"

        def read_label(value: Any, place: str, tally: Tally) -> tuple[float, float]:
            target = numbers.read(value, place, "label")
            if abs(target) > _LARGE_TARGET:
                tally.add(large, place)
            return target, 1.0

        return self.encode_labelled(rows, read_label)

    def initial_bias(self, examples: Tokens) -> list[float]:
        rows = np.linspace(0, len(examples) - 1, min(len(examples), _ROWS_FOR_MEAN)).round()
        sample = examples.read(rows.astype(np.int64))
        return [statistics.fmean(float(example["label"][0]) for example in sample)]

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        predicted, targets = logits_of(model, batch).squeeze(-1), batch["labels"]
        losses = (predicted - targets).square()
        outputs = {} if model.training else {"pairs": torch.stack([targets, predicted], dim=1)}
        return LossOutput(losses.sum(), outputs=outputs, row_losses=losses.detach())

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        from scipy.stats import pearsonr, spearmanr

        truth, predicted = evaluation.outputs["pairs"].double().numpy().T
        varies = np.ptp(truth) > 0 and np.ptp(predicted) > 0
        return {
            "rmse": float(np.sqrt(evaluation.loss)),
            "pearson": float(pearsonr(truth, predicted).statistic) if varies else np.nan,
            "spearman": float(spearmanr(truth, predicted).statistic) if varies else np.nan,
        }

    def mistakes(self, scored: Scored) -> Mistakes:
        truth, predicted = scored.evaluation.outputs["pairs"].double().numpy().T
        errors = predicted - truth

        def describe(position: int, _: object) -> dict[str, Any]:
            error = errors[position]
            values = {"prediction": predicted[position], "error": error, "loss": error**2}
            return {name: _rounded(value) for name, value in values.items()}

        types = dict.fromkeys(("prediction", "error", "loss"), pa.float64())
        return Mistakes(scored.rows, [np.abs(errors)], types, describe, ranks_all=True)

    def describe_label(self, target: Any) -> str:
        return f"{target:g}"

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        return {"prediction": pa.float64()}

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        values = self.logits(model, examples).squeeze(-1).tolist()
        return [{"prediction": _rounded(value)} for value in values]


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")
