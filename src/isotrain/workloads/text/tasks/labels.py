"""Class names as the data spells them, and which spellings mean the same class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Literal

import pyarrow as pa

from isotrain.data.cache import Tally
from isotrain.data.values import as_text, excerpt
from isotrain.errors import InputError, did_you_mean

LabelType = Literal["str", "int", "float", "bool"]
ARROW_TYPES = {"str": pa.string(), "int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
# Programs write an exponent with its sign. Without one, as in 1e1, it may be a hexadecimal code.
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][+-][0-9]{1,2})?")
_NUMBER_OR_CODE = re.compile(r"[+-]?(0|[1-9][0-9]*)?([.,][0-9]+|(?<=[0-9]))([eE][+-]?[0-9]{1,2})?")
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_MOST_CLASSES = 100_000


def int_if_whole(value: object) -> object:
    """Turn 1.0 into 1, because pandas reads a column of integers with a blank as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def label_name(value: object, place: str) -> str:
    """Return the label as text, without surrounding spaces and in Unicode's NFC form."""
    if isinstance(value, list | dict) and len(value) > 1:
        raise InputError(
            f"{place}: the row has several labels, {excerpt(value)}, and classification learns "
            "one for each row. Give --task multi-label, or --task token-classification if they "
            "are a tag for each word."
        )
    return unicodedata.normalize("NFC", as_text(int_if_whole(value), place, "label").strip())


def value_key(name: str) -> str:
    """Equal for spellings of one value, such as 12 and 12.0, or True and TRUE.

    01 and 1 differ, and so do 1.1 and 1.10, because they may be codes.
    """
    if name.lower() in ("true", "false"):
        return name.lower()
    if _NUMBER.fullmatch(name) and (number := Decimal(name)) == number.to_integral_value():
        return f"{number.to_integral_value():f}" if number else "0"
    return name


def name_key(name: str) -> str:
    """Like `value_key`, and also equal for "card_lost", "Card lost" and "CardLost"."""
    name = unicodedata.normalize("NFC", value_key(name.strip()).casefold())
    return _BETWEEN_WORDS.sub(" ", _BETWEEN_LETTERS.sub("", name))


def _grouped(names: Iterable[str], key: Callable[[str], object]) -> dict[object, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def merge_spellings(found: Counter[str]) -> tuple[Counter[str], list[str]]:
    """Count the spellings of one value as one class. Return the counts, and notices."""
    groups = _grouped((name for name, _ in found.most_common()), value_key).values()
    mixed = [names for names in groups if len(names) > 1]
    plain_numbers = any(_NUMBER.fullmatch(names[0]) for names in mixed)
    counts: Counter[str] = Counter()
    for names in groups:
        plain = plain_numbers and _NUMBER.fullmatch(names[0])
        counts[value_key(names[0]) if plain else names[0]] = sum(found[name] for name in names)
    notices = []
    if mixed:
        shown = first_few([" and ".join(map(repr, sorted(names))) for names in mixed], "; ")
        notices.append(f"Labels that spell the same value are one class: {shown}.")
    if alike := _look_alike(counts, name_key):
        notices.append(f"Separate classes differ only in case, spaces or underscores: {alike}.")
    if alike := _look_alike(filter(_NUMBER_OR_CODE.fullmatch, counts), _as_number):
        notices.append(
            f"Labels that may be codes are separate classes, though equal as numbers: {alike}. "
            "To make them one class, spell them the same."
        )
    return counts, notices


def _as_number(name: str) -> Decimal:
    return Decimal(name.replace(",", "."))


def _look_alike(names: Iterable[str], key: Callable[[str], object]) -> str:
    return listed(name for group in _grouped(names, key).values() if group[1:] for name in group)


def in_order(names: Iterable[str]) -> list[str]:
    names = list(names)
    return sorted(names, key=int if all(map(_INTEGER.fullmatch, names)) else None)


def check_class_count(counts: Counter[str], source: str) -> None:
    if len(counts) > _MOST_CLASSES:
        raise InputError(
            f"{source} has over {_MOST_CLASSES:,} different labels. Check --label-column; for "
            "numbers, use --task regression."
        )


class LabelNumbers:
    """Finds a label's id in a model's config: by its spelling, its value, and then its name."""

    def __init__(
        self,
        id2label: dict[int, str],
        *,
        by_number: bool,
        tallies: bool = True,
        unseen: Iterable[str] = (),
    ) -> None:
        """The `unseen` labels, which the model lacks, get the ids after its own."""
        self._tallies = tallies
        self._unseen = {value_key(name): n for n, name in enumerate(unseen, len(id2label))}
        self._numbers = {name: number for number, name in id2label.items()}
        self._by_key = [(key, _grouped(self._numbers, key)) for key in (value_key, name_key)]
        # Public datasets often give class ids where the model's config has names. Accept both.
        unnamed = all(name == f"LABEL_{number}" for number, name in id2label.items())
        has_numbers = any(_INTEGER.fullmatch(value_key(name)) for name in self._numbers)
        takes_ids = (by_number or unnamed) and not has_numbers
        self.ids = {str(number): number for number in id2label if takes_ids}
        """The class ids that may stand for the model's labels."""

    def by_name(self, label: str) -> int | None:
        if label in self._numbers:
            return self._numbers[label]
        for key, groups in self._by_key:
            if len(names := groups.get(key(label), [])) == 1:
                return self._numbers[names[0]]
        return None

    def knows(self, label: str) -> bool:
        return self.by_name(label) is not None or value_key(label) in self.ids

    def of(self, labels: Iterable[str], place: str, tally: Tally) -> list[int]:
        """The ids of one row's labels. `tally` counts the row if it spells one differently."""
        numbers, respelt, unseen = [], False, False
        for label in labels:
            number = self.by_name(label)
            respelt |= number is not None and label not in self._numbers
            unseen |= number is None and value_key(label) in self._unseen
            numbers.append(self._by_id(label, place) if number is None else number)
        if respelt and self._tallies:
            tally.add("with a label that is matched to the model's in another spelling", place)
        if unseen:
            tally.add("with a label that the model lacks, which counts as wrong", place)
        return numbers

    def _by_id(self, label: str, place: str) -> int:
        key = value_key(label)
        if (number := self.ids.get(key, self._unseen.get(key))) is None:
            names = list(self._numbers)
            raise InputError(
                f"{place}: the label {label!r} is not among the model's, which are "
                f"{listed(names)}. Correct the row, or add the label to the training data. To "
                "count such rows as wrong and go on, give --unseen-labels wrong."
                f"{did_you_mean(label, names)}"
            )
        return number


def label_type(types: set[type], names: Iterable[str]) -> LabelType:
    """The type of the data's labels, if every class name can be turned into it."""
    if types == {bool}:
        return "bool" if all(name.lower() in ("true", "false") for name in names) else "str"
    if types == {int}:
        return "int" if all(map(_INTEGER.fullmatch, names)) else "str"
    return "float" if types <= {int, float} and all(map(_NUMBER.fullmatch, names)) else "str"


def typed_label(name: str, kind: LabelType) -> str | float | bool:
    if kind == "bool":
        return name.lower() == "true"
    return int(name) if kind == "int" else float(name) if kind == "float" else name


def listed(names: Iterable[str]) -> str:
    return first_few([repr(name) for name in names])


def first_few(items: list[str], separator: str = ", ", most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + more
