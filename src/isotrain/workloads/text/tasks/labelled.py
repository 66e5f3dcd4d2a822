"""The base of the tasks that have named labels, for whole rows or for words."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from torch import Tensor

from isotrain.data.table import Table
from isotrain.engine.evaluation import Evaluation
from isotrain.workloads.text.tasks import labels
from isotrain.workloads.text.tasks.base import Task, TaskSettings
from isotrain.workloads.text.tasks.relabelling import set_labels


class LabelledTask(Task):
    _unseen: tuple[str, ...] = ()
    """The evaluation rows' labels that the model lacks. Their ids follow the model's own."""

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        super().__init__(settings, config, tokenizer)
        # Some configs have numbers where the names belong.
        config.id2label = {number: str(name) for number, name in config.id2label.items()}
        self._label_notices: list[str] = []

    def use_labels(self, found: Counter[str], source: str) -> list[str]:
        """Take the model's labels from those `found` in the training data. Returns notices."""
        counts, notices = labels.merge_spellings(found)
        if self._counts:
            # The scan before the split chose the labels. This one counts the training rows' share.
            numbers, names = self.label_numbers(training=True), self.config.id2label
            self._counts = Counter({names[numbers.by_name(x)]: n for x, n in counts.items()})
            return self._label_notices
        stored, elsewhere = self.config.id2label, self.trained_elsewhere
        self.head_change = set_labels(
            self.config, counts, source, self.auto_class, by_number=elsewhere
        )
        # The stored ids mean nothing for other labels.
        self.trained_elsewhere = elsewhere and self.config.id2label == stored
        self._counts, self._label_notices = counts, notices
        return notices

    @abstractmethod
    def labels_in(self, table: Table) -> Iterator[str]:
        """Every label of every row."""

    def admit_unseen_labels(self, tables: Iterable[Table]) -> None:
        numbers, unseen = self.label_numbers(training=False), dict[str, str]()
        for table in tables:
            for name in dict.fromkeys(self.labels_in(table)):
                if not numbers.knows(name):
                    unseen.setdefault(labels.value_key(name), name)
            labels.check_class_count(Counter(unseen.keys()), table.name)
        self._unseen = tuple(unseen.values())

    @property
    def has_unseen_labels(self) -> bool:
        return bool(self._unseen)

    @property
    def label_names(self) -> dict[int, str]:
        """The model's labels by id, and then the unseen ones."""
        known: dict[int, str] = self.config.id2label
        return known | dict(enumerate(self._unseen, len(known))) if self._unseen else known

    def label_numbers(self, *, training: bool) -> labels.LabelNumbers:
        if not training:
            return labels.LabelNumbers(
                self.config.id2label, by_number=self.trained_elsewhere, unseen=self._unseen
            )
        # `use_labels` has already announced the spellings that it merged.
        used = {
            number: name for number, name in self.config.id2label.items() if name in self._counts
        }
        return labels.LabelNumbers(used, by_number=False, tallies=False)

    def encoding_key(self, *, training: bool) -> list[Any]:
        key = [self.config.id2label, self.trained_elsewhere, training]
        key += () if training else self._unseen
        return [*super().encoding_key(training=training), *key]

    def describe_label(self, target: Any) -> str:
        return self.label_names[target]

    def typed_label(self, number: int) -> str | float | bool:
        """A label of the model, in the type that the training data gave it."""
        return labels.typed_label(self.config.id2label[number], self.settings.label_type)

    @property
    def label_type(self) -> pa.DataType:
        return labels.ARROW_TYPES[self.settings.label_type]

    @property
    def top_label_types(self) -> dict[str, pa.DataType]:
        return {"top_labels": pa.list_(self.label_type), "top_scores": pa.list_(pa.float64())}

    def top_labels(self, scores: Tensor, most: int | None) -> dict[str, Any]:
        """One row's columns for --top-k. Of equal scores, the label with the lower id is first."""
        if most is None:
            return {}
        values, numbers = (
            each[:most].tolist() for each in scores.sort(descending=True, stable=True)
        )
        return {
            "top_labels": [*map(self.typed_label, numbers)],
            "top_scores": [round(value, 6) for value in values],
        }

    def confusions(self, evaluation: Evaluation) -> list[tuple[str, str, int]]:
        counts = sorted(Counter(map(tuple, evaluation.outputs["pairs"].tolist())).items())
        names = self.label_names
        return [(names[true], names[found], count) for (true, found), count in counts]
