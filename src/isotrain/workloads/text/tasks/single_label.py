"""The base of the tasks that give each row one class, whatever their input is."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Example, Tally
from isotrain.data.table import Rows, Table
from isotrain.data.values import is_blank
from isotrain.data.views import BATCH_ROWS
from isotrain.engine.evaluation import Evaluation
from isotrain.strategies.objective import LossOutput
from isotrain.workloads.text.tasks import labels
from isotrain.workloads.text.tasks.batches import Batch
from isotrain.workloads.text.tasks.labelled import LabelledTask
from isotrain.workloads.text.tasks.mistakes import Mistakes, Scored, figure
from isotrain.workloads.text.tasks.predicting import PredictingTask


class SingleLabelTask(LabelledTask, PredictingTask):
    """A subclass encodes the inputs, and collates "labels" and "weights" beside them."""

    higher_is_better: ClassVar = {"loss": False, "accuracy": True, "macro_f1": True}
    _balanced = False

    @abstractmethod
    def batch_logits(self, model: Any, batch: Batch) -> Tensor:
        """Run the model on a collated batch, and return its logits in fp32."""

    @abstractmethod
    def example_logits(self, model: Any, examples: list[Example]) -> Tensor:
        """Run the model on examples from `encode_inputs`, and return its logits on the CPU."""

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        counts: Counter[str] = Counter()
        types: set[type] = set()
        for rows in table.batches(BATCH_ROWS):
            counts.update(filter(None, _label_names(rows)))
            values = map(labels.int_if_whole, rows.columns["label"])
            types.update(type(value) for value in values if not is_blank(value))
            labels.check_class_count(counts, table.name)
        notices = self.use_labels(counts, table.name)
        self.config.problem_type = "single_label_classification"
        self.settings.label_type = labels.label_type(types, self.config.id2label.values())
        self._balanced = recipe.class_weights == "balanced"
        if lone := [name for name, count in self._counts.items() if count == 1]:
            return [f"Classes with only one training row: {labels.listed(lone)}.", *notices]
        return notices

    def labels_in(self, table: Table) -> Iterator[str]:
        for rows in table.batches_of(["label"], BATCH_ROWS):
            yield from filter(None, _label_names(rows))

    def strata(self, rows: Rows) -> list[str]:
        # The split sorts the strata by name, so name each as the data does, and not by its key.
        names = _label_names(rows)
        return [self._first_spellings.setdefault(labels.value_key(name), name) for name in names]

    @cached_property
    def _first_spellings(self) -> dict[str, str]:
        return {}

    def encoding_key(self, *, training: bool) -> list[Any]:
        weights = self._class_weights() if training else {}
        return [*super().encoding_key(training=training), weights]

    def label_reader(self, *, training: bool) -> Callable[[Any, str, Tally], tuple[int, float]]:
        """Return the function that turns a label into its class id and its weight in the loss."""
        numbers = self.label_numbers(training=training)
        weights = self._class_weights() if training else {}

        def read_label(value: Any, place: str, tally: Tally) -> tuple[int, float]:
            (number,) = numbers.of([labels.label_name(value, place)], place, tally)
            if number not in self.config.id2label:
                return number, 0.0  # The loss of an unseen label is infinite, so it is left out.
            return number, weights.get(self.config.id2label[number], 1.0)

        return read_label

    def _class_weights(self) -> dict[str, float]:
        if not self._balanced:
            return {}
        even_share = self._counts.total() / len(self._counts)
        return {name: even_share / count for name, count in self._counts.items()}

    def loss(self, model: Any, batch: Batch) -> LossOutput:
        logits, targets = self.batch_logits(model, batch), batch["labels"]
        known = targets.clamp(max=logits.shape[-1] - 1) if self._unseen else targets
        losses = cross_entropy(logits, known, reduction="none") * batch["weights"]
        output = LossOutput(losses.sum(), row_losses=losses.detach())
        if model.training:
            return output
        pairs = torch.stack([targets, logits.argmax(-1)], dim=1)
        return output._replace(outputs={"pairs": pairs, "scores": logits.softmax(-1).amax(-1)})

    def measure(self, evaluation: Evaluation) -> dict[str, float]:
        from sklearn.metrics import f1_score

        truth, predicted = evaluation.outputs["pairs"].numpy().T
        return {
            "accuracy": float(np.mean(truth == predicted)),
            "majority_accuracy": float(np.bincount(truth).max() / len(truth)),
            "macro_f1": float(f1_score(truth, predicted, average="macro", zero_division=0)),
        }

    def mistakes(self, scored: Scored) -> Mistakes:
        truth, predicted = scored.evaluation.outputs["pairs"].numpy().T
        wrong = truth != predicted
        rows, predicted = scored.rows[wrong], predicted[wrong]
        scores, losses = scored.evaluation.outputs["scores"].numpy()[wrong], scored.losses[rows]

        def describe(position: int, _: object) -> dict[str, Any]:
            return {
                "prediction": self.typed_label(int(predicted[position])),
                "score": figure(scores[position]),
                "loss": figure(losses[position]),
            }

        types = self.output_types | {"loss": pa.float64()}
        return Mistakes(rows, [losses, scores], types, describe)

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        return {"prediction": self.label_type, "score": pa.float64()}

    @property
    def ranking_types(self) -> dict[str, pa.DataType]:
        return self.top_label_types

    def infer(
        self, model: Any, examples: list[Example], seeds: list[int], generation: Generation
    ) -> list[Any]:
        scores = self.example_logits(model, examples).softmax(-1)
        highest, numbers = (each.tolist() for each in scores.max(-1))
        return [
            {"prediction": self.typed_label(number), "score": round(score, 6)}
            | self.top_labels(row, generation.top_k)
            for number, score, row in zip(numbers, highest, scores, strict=True)
        ]


def _label_names(rows: Rows) -> list[str]:
    pairs = zip(rows.columns["label"], rows.places, strict=True)
    return [labels.label_name(value, place) for value, place in pairs]
