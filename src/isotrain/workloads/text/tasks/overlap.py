"""How closely a generated text matches its target."""

import re

SCORES = ("exact_match", "rouge_l")

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese have no spaces, so each of their characters counts as a word."""
_WORD = re.compile(
    rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+"
)


def overlap(text: str, target: str) -> tuple[float, float]:
    """The values of `SCORES`."""
    return float(exact_match(text, target)), rouge_l(text, target)


def exact_match(text: str, target: str) -> bool:
    """Runs of white space count as one, as most tokenizers can't tell them apart."""
    return text.split() == target.split()


def rouge_l(text: str, target: str) -> float:
    """The F1 of the longest common subsequence of words, ignoring case (Lin, 2004)."""
    words, wanted = _WORD.findall(text.lower()), _WORD.findall(target.lower())
    if not (words and wanted):
        return float(exact_match(text, target))
    positions: dict[str, int] = {}
    for position, word in enumerate(wanted):
        positions[word] = positions.get(word, 0) | 1 << position
    # Each bit is one column of the usual table, and is cleared where its row steps up.
    row = every = (1 << len(wanted)) - 1
    for word in words:
        matches = row & positions.get(word, 0)
        row = ((row + matches) | (row - matches)) & every
    return 2 * (len(wanted) - row.bit_count()) / (len(words) + len(wanted))
