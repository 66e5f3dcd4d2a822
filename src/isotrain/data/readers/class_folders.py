"""Read text files that are sorted into one folder for each class, such as pos/ and neg/."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from isotrain.config.reading import Reading
from isotrain.data.readers.base import DataFile
from isotrain.data.readers.split_names import splits_in
from isotrain.data.readers.text import TextTable
from isotrain.data.table import Rows

_NO_CLASS = re.compile(r"unsup(ervised)?|unlabell?ed", re.IGNORECASE)


def find_classes(paths: Sequence[str]) -> dict[str, str]:
    """Return the class of each file that has one: the first folder in which the paths differ.

    Folders of splits don't count, so train/pos/1.txt and pos/train/1.txt are both "pos".
    """
    folders = {path: path.split("/")[:-1] for path in paths}
    depths = Counter(len(names) for names in folders.values() if names)
    if depths.total() * 2 < len(paths) or not depths:
        return {}
    depth = max(depths, key=lambda depth: (depths[depth], depth))
    levels = [{own[i] for own in folders.values() if len(own) >= depth} for i in range(depth)]
    usable = _levels_without_splits(levels)
    if not usable:
        return {}
    # A set for evaluation may have only one class.
    level = next((i for i in usable if len(levels[i]) > 1), usable[-1])
    return {
        path: own[level]
        for path, own in folders.items()
        if len(own) > level
        and all(own[i] in levels[i] for i in range(level))
        and not _NO_CLASS.fullmatch(own[level])
    }


def _levels_without_splits(levels: list[set[str]]) -> list[int]:
    """Leave out levels such as train/ and test/, but not the classes valid/ and invalid/."""
    splits = [[own[-1] for own in map(splits_in, names) if own] for names in levels]
    last = len(levels) - 1
    usable = [i for i in range(last) if len(splits[i]) * 2 < len(levels[i])]
    named, folders = splits[last], len(levels[last])
    mostly = len(usable) == last and "train" in named and len(named) * 2 > folders
    return usable if mostly or len(named) == folders else [*usable, last]


class ClassFileTable(TextTable):
    """A text file whose rows all have its folder's name as their label."""

    def __init__(self, file: DataFile, reading: Reading, label: str) -> None:
        super().__init__(file, reading, ())
        self._label = self.decisions["label"] = label
        self.columns = ["text", "label"]

    def batches(self, size: int) -> Iterator[Rows]:
        for rows in super().batches(size):
            texts = [text.rstrip("\n") for text in rows.columns["text"]]
            yield Rows({"text": texts, "label": [self._label] * len(rows)}, rows.places)
