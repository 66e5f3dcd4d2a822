"""The benchmarks' rows: public data from a folder, or random words in rows of the same lengths."""

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Rows = list[dict[str, str]]
_PERCENTILES = (0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100)


@dataclass(frozen=True)
class Corpus:
    title: str
    file: str
    """Its place in the data folder."""
    read: Callable[[Path], Rows]
    lengths: dict[str, tuple[int, ...]]
    """Each text column's number of tokens at `_PERCENTILES`, as measured on the real rows."""
    classes: int = 0

    def invent(self, count: int, words: list[str]) -> Rows:
        """Rows of random `words`, which are as unevenly frequent as those of a real text."""
        generator = np.random.default_rng(0)
        chances = np.cumsum(1 / np.arange(1, len(words) + 1))

        def text(lengths: tuple[int, ...]) -> str:
            length = round(np.interp(100 * generator.random(), _PERCENTILES, lengths))
            drawn = np.searchsorted(chances, chances[-1] * generator.random(length))
            return "".join(words[index] for index in drawn)

        return [
            {column: text(lengths) for column, lengths in self.lengths.items()}
            | ({"label": f"class-{number % self.classes}"} if self.classes else {})
            for number in range(count)
        ]


def _banking(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def _wikitext(path: Path) -> Rows:
    """Its lines, with arbitrary labels."""
    lines = filter(None, map(str.strip, path.read_text("utf-8").splitlines()))
    return [{"text": line, "label": "abcd"[number % 4]} for number, line in enumerate(lines)]


def _json_lines(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def _gsm8k(path: Path) -> Rows:
    rows = _json_lines(path)
    return [{"prompt": row["question"], "completion": row["answer"]} for row in rows]


def _preferences(path: Path) -> Rows:
    """The turns before the answers are joined into one prompt."""
    return [
        {"prompt": "\n".join(turn["value"] for turn in row["conversations"])}
        | {side: row[side]["value"] for side in ("chosen", "rejected")}
        for row in json.loads(path.read_text("utf-8"))
    ]


BANKING = Corpus(
    "Banking77",
    "banking77/train.csv",
    _banking,
    {"text": (2, 6, 7, 8, 9, 10, 11, 13, 14, 17, 26, 35, 51, 96)},
    classes=77,
)
WIKITEXT = Corpus(
    "WikiText",
    "wikitext2/wiki.test.raw",
    _wikitext,
    {"text": (1, 5, 6, 8, 12, 40, 78, 106, 134, 170, 224, 267, 365, 523)},
    classes=4,
)
PREFERENCES = Corpus(
    "LLaMA-Factory's preference pairs",
    "chats/preferences.json",
    _preferences,
    {
        "prompt": (6, 15, 24, 41, 72, 103, 172, 416, 538, 767, 1113, 1321, 1679, 4016),
        "chosen": (1, 13, 31, 89, 182, 257, 316, 369, 422, 471, 543, 645, 929, 1182),
        "rejected": (1, 31, 63, 116, 211, 274, 340, 392, 454, 502, 594, 672, 974, 1028),
    },
)
XQUAD = Corpus(
    "XQuAD",
    "xquad/train.jsonl",
    _json_lines,
    {
        "query": (4, 7, 8, 10, 11, 11, 12, 13, 14, 16, 18, 20, 24, 32),
        "positive": (34, 75, 94, 109, 126, 138, 152, 163, 185, 222, 250, 281, 606, 617),
    },
)
GSM8K = Corpus(
    "GSM8K",
    "gsm8k/train.jsonl",
    _gsm8k,
    {
        "prompt": (19, 32, 36, 42, 47, 52, 56, 61, 67, 76, 89, 101, 129, 194),
        "completion": (30, 58, 64, 77, 89, 100, 113, 127, 143, 164, 194, 229, 296, 454),
    },
)
