"""Tell from their names which files belong to the train, validation and test splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from isotrain.data.readers import compression
from isotrain.data.readers.formats import format_of, is_table_name

SPLIT_WORDS = {
    "train": ("train", "training", "trn"),
    # CoNLL-2003 calls its validation split testa.
    "validation": (
        "validation",
        "valid",
        "val",
        "dev",
        "devel",
        "development",
        "validate",
        "testa",
    ),
    "test": (
        *("test", "testing", "eval", "evaluation", "tst", "testb", "devtest"),
        *(f"{word}{gap}out" for word in ("hold", "held") for gap in ("", " ", "-", "_")),
    ),
}
_SPLIT_OF_WORD = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_FILLER = "data|dataset|set|sets|split|file|files"
_SPLIT_WORD = re.compile(rf"({'|'.join(_SPLIT_OF_WORD)})(?:{_FILLER})?")
_ANY_SPLIT_WORD = re.compile("|".join(_SPLIT_OF_WORD))
_NO_TEST = re.compile(
    r"test(ament|if|imon|ost)\w*|(la|con|pro|at|de|fas|grea|shor|hot|cu|smar|swee|\w+gh)test"
)
_SAYS_NOTHING = re.compile(rf"{_FILLER}|part|shard|of|v|my|final|full|new|clean|small|dat")
_COMPANION = re.compile(
    r"((train|test|dev|val)[a-z]*[-_.])?(notes?\d*|labels?|classes|categories|tags|vocab|ids|stats"
    r"|label[-_]?(names|map|list)|label2id|id2label|meta(data)?|config|submission|readme)\.\w+",
    re.IGNORECASE,
)


class Mark(NamedTuple):
    """What a name says about the split of a file."""

    split: str
    clear: bool
    """True for test.csv, and for sst_test.csv beside sst.csv. False for blood_test.csv alone."""
    at_edge: bool = True
    """False if other words surround the split's, as in blood_test_results.csv."""


def split_of_word(word: str) -> str | None:
    found = _SPLIT_WORD.fullmatch(word.lower())
    return _SPLIT_OF_WORD[found[1]] if found else None


def splits_in(name: str) -> list[str]:
    """Return the splits that the words of one file or folder name stand for."""
    return [split for word in _words(name) if (split := split_of_word(word))]


def find_marks(paths: Collection[str]) -> dict[str, Mark]:
    """Return the mark of each relative path that has one, in a folder's name or in its own."""
    children = defaultdict(set)
    for path in paths:
        parts = tuple(path.split("/"))
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    levels = {folder: _mark_siblings(names) for folder, names in children.items()}
    divided = {
        folder: len({mark.split for mark in level.values() if mark.clear}) > 1
        for folder, level in levels.items()
    }
    marks: dict[str, Mark] = {}
    for path in paths:
        parts, settled = tuple(path.split("/")), False
        for depth, name in enumerate(parts):
            mark, outer = levels[parts[:depth]].get(name), marks.get(path)
            # Below train/ beside test/, a folder is a class, even if it is called "dev".
            if mark is None or (settled and depth < len(parts) - 1):
                continue
            # training/test.csv is a test file, but test/train.csv is one too, unless it has a pair.
            yields = outer and (divided[parts[:depth]] or outer.split == "train" or not outer.clear)
            if outer is None or (mark.clear and yields):
                marks[path] = mark
                settled = mark.clear and divided[parts[:depth]]
    return marks


def is_companion(path: str) -> bool:
    """True for a name such as notes.txt or labels.csv, which may only describe the data."""
    return bool(_COMPANION.fullmatch(path.rpartition("/")[2]))


def marked_by_chance(marks: Mapping[str, Mark], paths: Collection[str]) -> bool:
    """True if the marks are the topics of a few documents, as testing.md is in a manual."""
    if len(marks) in (0, len(paths)) or any(map(is_table_name, marks)):
        return False
    divided = len({mark.split for mark in marks.values()}) > 1
    if all(path.lower().endswith((".md", ".rst")) for path in marks):
        return not divided or len(marks) * 2 <= len(paths)
    # Unlike "training", "train" beside another split is seldom a topic.
    if divided and any(m.clear and re.search("train(?!ing)", p.lower()) for p, m in marks.items()):
        return False
    others = [p for p in paths if not (p in marks or is_table_name(p) or is_companion(p))]
    return len(others) > len(marks)


def _mark_siblings(names: Collection[str]) -> dict[str, Mark]:
    if not _ANY_SPLIT_WORD.search(" ".join(names).lower()):
        return {}
    words = {name: _words(name) for name in names}
    found = {name: list(filter(None, map(split_of_word, words[name]))) for name in names}
    # The last word counts, as in training_data_test.csv, unless that leaves nothing to train on.
    splits = {name: own[-1] if own else None for name, own in found.items()}
    with_train = [name for name in names if "train" in found[name]]
    if len(with_train) == 1 and len(set(splits.values()) - {None}) > 1:
        splits[with_train[0]] = "train"

    rests = {name: tuple(w for w in words[name] if not split_of_word(w)) for name in names}
    marks = _mark_glued_pairs(names)
    for split in filter(None, set(splits.values())):
        others = [rests[name] for name in names if splits[name] != split]
        twins, uses = set(others), Counter(word for rest in others for word in set(rest) - {"the"})
        for name in (name for name in names if splits[name] == split):
            shared = all(uses[word] * 2 >= max(len(others), 1) for word in rests[name])
            clear = shared or rests[name] in twins
            if clear or "development" not in words[name]:
                at_edge = bool(split_of_word(words[name][0]) or split_of_word(words[name][-1]))
                marks[name] = Mark(split, clear, at_edge)
    if Mark("train", True) in marks.values():
        for name in names:
            if name not in marks and any(map(_is_glued_test, words[name])):
                marks[name] = Mark("test", True)
    return marks


def _is_glued_test(word: str) -> bool:
    """True for "publictest" and "tests", but not for an English word such as "latest"."""
    return (word.startswith("test") or word.endswith("test")) and not _NO_TEST.fullmatch(word)


def _mark_glued_pairs(names: Collection[str]) -> dict[str, Mark]:
    """Find imdbtest.csv beside imdbtrain.csv. latest.csv has no such partner."""
    lowered = {name.lower(): name for name in names}
    marks: dict[str, Mark] = {}
    for own, name in lowered.items():
        for word in ("test", "validation", "valid", "val", "dev"):
            if word in own and (partner := lowered.get("train".join(own.rsplit(word, 1)))):
                marks |= {name: Mark(_SPLIT_OF_WORD[word], True), partner: Mark("train", True)}
    return marks


def _words(name: str) -> list[str]:
    """Split "imdbTestSet-v1.csv.gz" into "imdb" and "test"."""
    name = compression.EXTENSION.sub("", name)
    name = PurePosixPath(name).stem if format_of(name) else name
    # SemEval and HumanEval are single words.
    name = re.sub(r"(?<=[a-z])(?=[A-Z])(?!Eval)", " ", name).lower()
    words = re.findall(r"[a-z]+|[^\W\d_a-z]+", re.sub(r"h[eo]ld[-_ ]?out", "holdout", name))
    return [word for word in words if not _SAYS_NOTHING.fullmatch(word)]
