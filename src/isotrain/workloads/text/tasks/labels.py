"""Class names as the data spells them, and their ids in a model's config."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from isotrain.data.values import as_text
from isotrain.errors import InputError, did_you_mean

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_MOST_CLASSES = 100_000


def int_if_whole(value: object) -> object:
    """Turn 1.0 into 1, because pandas reads a column of integers with a blank as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def label_name(value: object, place: str) -> str:
    """Return the label as text, without surrounding spaces and in Unicode's NFC form."""
    return unicodedata.normalize("NFC", as_text(int_if_whole(value), place, "label").strip())


def set_labels(config: Any, counts: Counter[str], source: str) -> None:
    """Give each class an id. A model that already has all the classes keeps its ids and head."""
    known = set(config.id2label.values())
    if len(known) < 2 or not counts.keys() <= known:
        if len(counts) < 2:
            found = f"only the label {next(iter(counts))!r}" if counts else "no labels"
            raise InputError(f"{source} has {found}. A classifier needs two; check --label-column.")
        names = sorted(counts, key=int if all(map(_INTEGER.fullmatch, counts)) else None)
        config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in config.id2label.items()}


def check_class_count(counts: Counter[str], source: str) -> None:
    if len(counts) > _MOST_CLASSES:
        raise InputError(
            f"{source} has over {_MOST_CLASSES:,} different labels. Check --label-column; for "
            "numbers, use --task regression."
        )


class LabelNumbers:
    def __init__(self, config: Any, *, by_number: bool) -> None:
        self._numbers = {name: number for number, name in config.id2label.items()}
        self._names = list(self._numbers)
        # Public datasets often give class ids where the model's config has names. Accept both.
        if by_number and not any(map(_INTEGER.fullmatch, self._names)):
            self._numbers |= {str(number): number for number in config.id2label}

    def of(self, label: str, place: str) -> int:
        if label not in self._numbers:
            raise InputError(
                f"{place}: the label {label!r} is not among the model's, which are "
                f"{_listed(self._names)}. Correct the row, or add the label to the training data."
                f"{did_you_mean(label, self._names)}"
            )
        return int(self._numbers[label])


def label_type(types: set[type]) -> Literal["str", "int", "bool"]:
    return "int" if types == {int} else "bool" if types == {bool} else "str"


def typed_label(name: str, kind: str) -> str | int | bool:
    return int(name) if kind == "int" else name.lower() == "true" if kind == "bool" else name


def label_notices(counts: Counter[str]) -> list[str]:
    notices = []
    if lone := [name for name, count in counts.items() if count == 1]:
        notices.append(f"Classes with only one training row: {_listed(lone)}.")
    spellings = defaultdict(list)
    for name in counts:
        spellings[" ".join(name.split()).casefold()].append(name)
    if alike := [name for names in spellings.values() if len(names) > 1 for name in names]:
        notices.append(f"Separate classes differ only in case or spaces: {_listed(alike)}.")
    return notices


def _listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def count_pairs(config: Any, pairs: list[list[int]]) -> list[tuple[str, str, int]]:
    counts = sorted(Counter(map(tuple, pairs)).items())
    return [(config.id2label[true], config.id2label[found], n) for (true, found), n in counts]
