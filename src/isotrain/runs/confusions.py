"""A classifier's confusion matrix, which is saved at every evaluation."""

import re
from collections import Counter
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from isotrain.runs.storage import Folder

_FOLDER = "confusions"


class ClassScore(NamedTuple):
    label: str
    support: int
    precision: float
    recall: float
    f1: float


class Confusions(BaseModel):
    counts: list[tuple[str, str, int]]
    """(true label, predicted label, count), for each pair that occurred."""

    def scores(self) -> list[ClassScore]:
        """The scores of each class, lowest F1 first."""
        true, found, right = Counter[str](), Counter[str](), Counter[str]()
        for truth, predicted, count in self.counts:
            true[truth] += count
            found[predicted] += count
            right[truth] += count * (truth == predicted)
        scores = [
            ClassScore(
                label,
                true[label],
                right[label] / (found[label] or 1),
                right[label] / (true[label] or 1),
                2 * right[label] / (true[label] + found[label]),
            )
            for label in true + found
        ]
        return sorted(scores, key=lambda score: (score.f1, score.label))

    def most_common(self, most: int) -> list[tuple[str, str, int]]:
        mistakes = (entry for entry in self.counts if entry[0] != entry[1])
        return sorted(mistakes, key=lambda entry: -entry[2])[:most]

    def save(self, run: Folder, step: int) -> None:
        (run / _FOLDER).write(f"step-{step}.json", self.model_dump_json().encode())


def read_confusions(run: Folder, step: int | None) -> tuple[int, Confusions] | None:
    """Read the matrix of `step`, or the latest if `step` has none. Returns its step too."""
    matches = (re.fullmatch(r"step-(\d+)\.json", name) for name in (run / _FOLDER).names())
    steps = [int(match[1]) for match in matches if match]
    if not steps:
        return None
    chosen = step if step is not None and step in steps else max(steps)
    try:
        return chosen, Confusions.model_validate_json((run / _FOLDER).read(f"step-{chosen}.json"))
    except ValidationError:
        return None
