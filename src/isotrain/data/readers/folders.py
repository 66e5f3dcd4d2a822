"""Choose which of a folder's files to read, in what order, and for which split."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from isotrain.data.columns import list_names
from isotrain.data.readers.formats import format_of
from isotrain.errors import InputError, counted, did_you_mean

HELD_OUT = "<held out>"
"""A split name that selects the validation split, or the test split if there is no such split."""

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|changelog|notice)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE
)


def in_natural_order(paths: Iterable[str]) -> list[str]:
    """Sort with part-2 before part-10, in the same order on every operating system."""

    def key(path: str) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", path.casefold())
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path

    return sorted(paths, key=key)


def is_hidden(relative: str) -> bool:
    """True for a tool's own file or folder, such as .DS_Store, _SUCCESS or Excel's ~$ lock."""
    own = (".", "~$", "__", "_SUCCESS", "_metadata", "_common_metadata", "_temporary", "_delta_log")
    return any(part.startswith(own) for part in PurePosixPath(relative).parts)


def refuse_split(wanted: str | None, name: str) -> None:
    """Refuse to take a split from a source that has none: it could evaluate on training rows."""
    if wanted not in (None, HELD_OUT):
        raise InputError(
            f"{name} has no splits, so {wanted!r} can't be selected. Remove the split option, and "
            "either put those rows in their own file or hold some out with --eval-fraction."
        )


def choose_split(available: Collection[str], wanted: str | None, name: str) -> str:
    if wanted in (None, HELD_OUT) and len(available) == 1:
        return next(iter(available))
    if wanted == HELD_OUT:
        wanted = "test" if set(available).isdisjoint(_SPLIT_WORDS["validation"]) else "validation"
    wanted = wanted or "train"
    for split in (wanted, *_SPLIT_WORDS.get(_SPLIT_OF_WORD.get(wanted, ""), ())):
        if split in available:
            return split
    raise InputError(
        f"{name} has no split {wanted!r}. Its splits are {list_names(list(available))}."
        f"{did_you_mean(wanted, available)}"
    )


def choose_files(
    paths: Iterable[str], name: str, data_format: str | None, split: str | None
) -> tuple[list[str], list[str]]:
    """Return the data files among a folder's relative `paths`, and notes on the skipped ones."""
    files = in_natural_order(p for p in paths if not _NOT_DATA.fullmatch(PurePosixPath(p).name))
    if data_format:
        chosen = [path for path in files if format_of(path) == data_format] or files
    else:
        known = [path for path in files if format_of(path)]
        tables = [path for path in known if format_of(path) != "text"]
        # Text files beside tables are probably documentation, unless they outnumber the tables.
        chosen = tables if len(tables) * 2 >= len(known) else known
    if not chosen:
        raise InputError(
            f"{name} holds no data files. If it has some with unusual names, give --data-format."
        )
    # `unzstd` and `unxz -k` leave the archive beside the unpacked file. Don't read the rows twice.
    archives = {path + extension for path in chosen for extension in (".bz2", ".xz", ".zst")}
    chosen = [path for path in chosen if path not in archives]
    notes = []
    if passed := in_natural_order(set(files) - set(chosen)):
        notes.append(f"{name}: skipped {counted(len(passed), 'file')}: {list_names(passed)}.")
    splits: dict[str, list[str]] = {}
    for path in chosen:
        words = re.split(r"[^a-z]+", path.lower())
        found = next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), "")
        splits.setdefault(found, []).append(path)
    unnamed = splits.pop("", [])
    if not splits:
        refuse_split(split, name)
    elif split not in (None, HELD_OUT) or (len(splits) > 1 and len(unnamed) * 2 < len(chosen)):
        split = choose_split(splits, split, name)
        if others := in_natural_order(set(chosen) - set(splits[split])):
            notes.append(f"{name}: read the {split} split, and not {list_names(others)}.")
        chosen = splits[split]
    return chosen, notes
