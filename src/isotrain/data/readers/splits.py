"""Select one split of a dataset, or of the files in a folder."""

from collections.abc import Collection, Mapping

from isotrain.data.columns import list_names
from isotrain.data.readers.formats import is_table_name
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.split_names import (
    SPLIT_WORDS,
    Mark,
    find_marks,
    marked_by_chance,
    split_of_word,
    splits_in,
)
from isotrain.errors import InputError, did_you_mean

HELD_OUT = "<held out>"
"""A split name that selects the validation split, or the test split if there is no such split."""
ALL = "all"
"""A split name that selects the files of every split."""


class MissingSplitError(InputError):
    """A source's files have no such split. One of its columns may still mark it."""


def refuse_split(wanted: str | None, name: str, purpose: Purpose) -> None:
    """Refuse to take a split from a source that has none: it could evaluate on training rows."""
    if wanted not in (None, HELD_OUT, ALL):
        other = ", and give those rows as --eval-data or hold some out with --eval-fraction"
        raise MissingSplitError(
            f"{name} has no splits, so {wanted!r} can't be selected. Remove "
            f"{purpose.split_option}{other * (purpose.split_option == '--eval-split')}."
        )


def choose_split(
    available: Collection[str], wanted: str | None, name: str, purpose: Purpose
) -> str:
    if wanted in (None, HELD_OUT, ALL) and len(available) == 1:
        return next(iter(available))
    if wanted == HELD_OUT:
        wanted = "test" if set(available).isdisjoint(SPLIT_WORDS["validation"]) else "validation"
    wanted = wanted or "train"
    for split in (wanted, *SPLIT_WORDS.get(split_of_word(wanted) or "", ())):
        if split in available:
            return split
    raise MissingSplitError(
        f"{name} has no split {wanted!r}. Its splits are {list_names(list(available))}."
        f"{did_you_mean(wanted, available)} Choose one with {purpose.split_option}."
    )


def files_of_split(
    files: list[str],
    wanted: str | None,
    name: str,
    purpose: Purpose,
    *,
    classes: Mapping[str, str],
    pattern: bool,
    alone: bool,
) -> tuple[list[str], str | None, list[str]]:
    """Return the files to read, the name of their split if others are left out, and notes.

    `pattern` says that a pattern matched the files, and `alone` that none was skipped beside them.
    `classes` has the folder that names each file's class, which marks no split.
    """
    if wanted == ALL:
        return files, None, []
    names = {path: path for path in files}
    for path, label in classes.items():
        names[path] = "/".join(f"/{path}".rsplit(f"/{label}/", 1))[1:]
    found = find_marks(names.values())
    marks = {path: found[names[path]] for path in files if names[path] in found}
    notes: list[str] = []
    if wanted in (None, HELD_OUT):
        if marked_by_chance(marks, files) and (classes or not purpose.needs_labels()):
            held_out = [path for path, mark in marks.items() if mark.split != "train"]
            return files, None, _trained_on(held_out, wanted, name, movable=True)
        marks, notes = _without_doubtful(marks, files, wanted, name, purpose)
    if not marks:
        refuse_split(wanted, name, purpose)
        return files, None, notes
    groups: dict[str, list[str]] = {}
    for path in filter(marks.__contains__, files):
        groups.setdefault(marks[path].split, []).append(path)

    only_train = set(groups) == {"train"}
    if wanted == HELD_OUT:
        if purpose.predicting and (pattern or len(groups) == 1):
            return files, None, notes
        if only_train:
            notes.append(f"{name} has no validation or test split, so its training files are read.")
        if only_train or (pattern and "train" not in groups and len(marks) == len(files)):
            return files, None, notes
    elif wanted is None and only_train:
        return files, None, notes
    if unnamed := [path for path in files if path not in marks]:
        groups.setdefault("train", unnamed)

    split = choose_split(groups, wanted, name, purpose)
    asked = splits_in(name.rstrip("/").rpartition("/")[2]) or not purpose.has_options
    if wanted is None and split != "train" and not asked:
        problem = f"{name} has no training file, only the {split} split: {list_names(files)}."
        if not alone:
            raise InputError(
                f"{problem} Name the file to train on, or give --train-split {split} to use these."
            )
        notes.append(f"{problem} It is trained on.")
    return groups[split], split, notes


def _without_doubtful(
    marks: dict[str, Mark], files: list[str], wanted: str | None, name: str, purpose: Purpose
) -> tuple[dict[str, Mark], list[str]]:
    """Drop the marks of names that may hold a split's word by chance, such as night-train.txt."""
    splits = {mark.split for mark in marks.values()}
    doubtful = [path for path, mark in marks.items() if not mark.clear and mark.split != "train"]
    if not doubtful:
        kept = {path: mark for path, mark in marks.items() if mark.clear}
        # Among titles, one that names a train is not the only file to train on.
        titles = len(marks) * 4 < len(files) and not any(map(is_table_name, marks))
        return kept if titles else marks, []
    tables = [
        path
        for path in doubtful
        if is_table_name(path) or ("/" not in path and purpose.needs_labels())
    ]
    has_train = any(mark.clear and mark.split == "train" for mark in marks.values())
    if has_train or (len(splits) > 1 and (tables or len(marks) * 2 > len(files))):
        return marks, []
    likely = [path for path in tables if marks[path].at_edge]
    if likely and len(marks) < len(files) and purpose.has_options and not purpose.predicting:
        if wanted == HELD_OUT:
            return marks, []
        raise InputError(
            f"{name}: can't tell whether {list_names(likely)} is held out for evaluation. Give "
            "--train-split train to leave it out, or --train-split all to train on it too."
        )
    kept = {path: mark for path, mark in marks.items() if mark.clear}
    return kept, _trained_on(doubtful, wanted, name, movable=len(marks) < len(files))


def _trained_on(paths: list[str], wanted: str | None, name: str, *, movable: bool) -> list[str]:
    if wanted or not paths:
        return []
    advice = " To leave it out, move it to another folder." * movable
    return [f"{name}: {list_names(paths)} is trained on, though its name may mark a split.{advice}"]


def notes_on_list(paths: list[str], wanted: str | None) -> list[str]:
    """Warn of a list that mixes splits. All of its files are read, because the user named them."""
    while all("/" in path for path in paths) and len({p.partition("/")[0] for p in paths}) == 1:
        paths = [path.partition("/")[2] for path in paths]
    marks = {path: mark.split for path, mark in find_marks(paths).items() if mark.clear}
    odd = [path for path, split in marks.items() if (split == "train") == (wanted == HELD_OUT)]
    if wanted not in (None, HELD_OUT) or not 0 < len(odd) < len(paths):
        return []
    kind = "training" if wanted else "held-out"
    return [
        f"The list of files has {list_names(odd)}, which is read with the others though its name "
        f"marks it as {kind} data. If that is a mistake, remove it from the list."
    ]
