"""Choose a model's labels from the training data, and decide what becomes of its trained head."""

from collections import Counter
from typing import Any

from isotrain.errors import InputError, counted
from isotrain.models import heads
from isotrain.models.heads import HeadChange
from isotrain.workloads.text.tasks.labels import (
    LabelNumbers,
    first_few,
    in_order,
    listed,
    value_key,
)


def set_labels(
    config: Any, counts: Counter[str], source: str, auto_class: str, *, by_number: bool
) -> HeadChange:
    """Give each class an id. A model that already has all the classes keeps its ids and head.

    `by_number` says whether the data's labels may be the ids of the model's classes.
    """
    stored, kind = dict(config.id2label), auto_class.removeprefix("AutoModelFor")
    known = set(stored.values())
    # A head with both 1 and 1.0 must lose one, or evaluation could match the untrained row.
    twins = set(map(value_key, known - counts.keys())) & set(map(value_key, counts))
    is_subset = len(known) > 1 and counts.keys() <= known and not twins
    if not is_subset and len(counts) < 2:
        found = f"only the label {next(iter(counts))!r}" if counts else "no labels"
        remedy = "check --label-column"
        if counts and heads.has_head(config, kind):
            remedy = f"add rows of the model's labels, which are {listed(stored.values())}"
        raise InputError(f"{source} has {found}. A classifier needs two; {remedy}.")
    names = stored if is_subset else dict(enumerate(in_order(counts)))

    if not heads.has_head(config, kind):
        change = _other_head(config, kind, len(names))
    elif is_subset:
        change = _whole_head([name for name in stored.values() if name not in counts])
    elif len(stored) == 1:
        change = _new_head("gives one number", 1, len(names))
    elif matches := _match(config, counts, by_number):
        change = _moved_head(stored, names, matches)
    else:
        change = _new_head(
            f"has the labels {listed(stored.values())}, and the data has none of them",
            len(stored),
            len(names),
            " If they are the same classes, write the data's names for them in id2label, in the "
            "config.json of a copy of the model.",
        )
    config.id2label, config.label2id = names, {name: number for number, name in names.items()}
    return change


def set_one_output(config: Any, auto_class: str) -> HeadChange:
    """Set the model up for regression."""
    kind, change = auto_class.removeprefix("AutoModelFor"), HeadChange()
    if not heads.has_head(config, kind):
        change = _other_head(config, kind, 1)
    elif config.num_labels > 1:
        change = _new_head(f"has {config.num_labels:,} classes", config.num_labels, 1)
    config.id2label, config.label2id = {0: "value"}, {"value": 0}
    return change


def _match(config: Any, counts: Counter[str], by_number: bool) -> dict[int, str]:
    """Map stored ids to the data's labels."""
    numbers = LabelNumbers(config.id2label, by_number=by_number)
    unnamed = not heads.names_its_labels(config)
    values = {value_key(name): name for name in counts}
    if values.keys() == {"false", "true"} and len(numbers.ids) == 2 and unnamed:
        return {0: values["false"], 1: values["true"]}
    # Labels from 1 to 5 are not the ids of five classes. A head without names may gain ids, though.
    extends = "0" in values and unnamed
    if values.keys() <= numbers.ids.keys() or (extends and all(map(str.isdecimal, values))):
        return {number: values[text] for text, number in numbers.ids.items() if text in values}
    matches: dict[int, str] = {}
    # Of two labels that match one row, it goes to the exact spelling, or else to the commoner.
    for name, _ in counts.most_common():
        if (number := numbers.by_name(name)) is not None and (
            number not in matches or name == config.id2label[number]
        ):
            matches[number] = name
    return matches


def _whole_head(unseen: list[str]) -> HeadChange:
    if not unseen:
        return HeadChange()
    return HeadChange(
        notice=f"The model's head is kept whole, with {counted(len(unseen), 'label')} that no "
        f"training row has: {listed(unseen)}. Training teaches it not to predict such a label."
    )


def _moved_head(
    stored: dict[int, str], names: dict[int, str], matches: dict[int, str]
) -> HeadChange:
    ids, kept = {name: number for number, name in names.items()}, set(matches.values())
    head_ids = [ids[matches[row]] if row in matches else None for row in range(len(stored))]
    notice = f"The model's head keeps its weights for {counted(len(matches), 'label')}."
    pairs = [(stored[row], name) for row, name in sorted(matches.items())]
    if renamed := [f"{old!r} to {new!r}" for old, new in pairs if old != new]:
        notice += f" Renamed: {first_few(renamed)}."
    if added := [name for name in names.values() if name not in kept]:
        notice += f" Added: {listed(added)}."
    if retired := [name for row, name in stored.items() if row not in matches]:
        notice += f" Retired, for having no training row: {listed(retired)}."
    return HeadChange(
        None if head_ids == list(names) else head_ids, notice, adds_labels=bool(added)
    )


def _other_head(config: Any, kind: str, count: int) -> HeadChange:
    if not heads.has_other_head(config, kind):
        return HeadChange()
    name = config.architectures[0]
    stored = 1 if name.endswith("MultipleChoice") else config.num_labels
    return _new_head(f"is for another task ({name})", stored, count)


def _new_head(reason: str, stored: int, count: int, remedy: str = "") -> HeadChange:
    # transformers draws a layer of another size anew, but it would load one of the same size.
    return HeadChange(
        [None] * stored if stored == count else None,
        f"The model's head {reason}, so its output layer starts from random weights.{remedy}",
        starts_anew=True,
    )
