"""The base of the tasks that have named labels, for whole rows or for words."""

from collections import Counter
from typing import Any

from isotrain.engine.evaluation import Evaluation
from isotrain.workloads.text.tasks import labels
from isotrain.workloads.text.tasks.base import Task, TaskSettings
from isotrain.workloads.text.tasks.relabelling import set_labels


class LabelledTask(Task):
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

    def label_numbers(self, *, training: bool) -> labels.LabelNumbers:
        if not training:
            return labels.LabelNumbers(self.config.id2label, by_number=self.trained_elsewhere)
        # `use_labels` has already announced the spellings that it merged.
        used = {
            number: name for number, name in self.config.id2label.items() if name in self._counts
        }
        return labels.LabelNumbers(used, by_number=False, tallies=False)

    def encoding_key(self, *, training: bool) -> list[Any]:
        key = [self.config.id2label, self.trained_elsewhere, training]
        return [*super().encoding_key(training=training), *key]

    def describe_label(self, target: Any) -> str:
        return str(self.config.id2label[target])

    def confusions(self, evaluation: Evaluation) -> list[tuple[str, str, int]]:
        counts = sorted(Counter(map(tuple, evaluation.outputs["pairs"].tolist())).items())
        names = self.config.id2label
        return [(names[true], names[found], count) for (true, found), count in counts]
