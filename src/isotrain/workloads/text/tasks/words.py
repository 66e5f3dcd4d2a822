"""Read words or tags from a list, from a list written as text, or from space-separated text."""

import ast
import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from isotrain.data.values import as_text, is_blank
from isotrain.errors import InputError

MAX_WORDS = 1_000_000
_OPENING, _CLOSING = "([\"'\u201c\u2018", ".,;:!?)]\"'\u201d\u2019"
QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]"""


def words_of(value: Any, place: str) -> list[str]:
    words = parse_list(value, place, QUOTED)
    return _split(as_text(value, place, "text"), place) if words is None else words


def running_words_of(value: Any, place: str) -> list[str]:
    """Like `words_of`, but split punctuation from the words of plain text, as tagged corpora do."""
    if (words := parse_list(value, place, QUOTED)) is not None:
        return words
    words = []
    for word in _split(as_text(value, place, "text"), place):
        core = word.lstrip(_OPENING)
        stem = core.rstrip(_CLOSING)
        words += [word[: len(word) - len(core)], stem, core[len(stem) :]]
    return list(filter(None, words))


def tags_of(value: Any, place: str) -> list[str]:
    if (tags := parse_list(value, place, rf"{QUOTED}|-?[0-9]++(?:\.0*+(?![0-9]))?")) is not None:
        return [tag.strip() for tag in tags]
    text = as_text(value, place, "text").strip()
    if re.match(r"""\[\s*['"0-9]""", text) or re.fullmatch(r"\[[^\]]*[,\s][^\]]*\]", text):
        raise InputError(
            f"{place}: the tags look like a list, but can't be read as one. Write them as JSON, "
            "or with only spaces between them."
        )
    return _split(text, place)


def _split(text: str, place: str) -> list[str]:
    return _checked(text.split(maxsplit=MAX_WORDS), place)


def _checked(items: list[Any], place: str) -> list[Any]:
    if len(items) > MAX_WORDS:
        raise InputError(
            f"{place}: the row has more words or tags than the limit of {MAX_WORDS:,}. Split it "
            "into sentences or paragraphs."
        )
    return items


def parse_list(value: Any, place: str, item: str) -> list[str] | None:
    """Read a list, or its text in JSON's, Python's or NumPy's form. Otherwise return None."""
    if isinstance(value, str) and (text := value.strip()).startswith("["):
        with suppress(ValueError, SyntaxError):
            if text.startswith('["'):
                with suppress(ValueError):
                    return parse_list(json.loads(text), place, item)
            if re.fullmatch(rf"\[\s*+(?:(?:{item})[,\s]*+)*+\]", text):
                items = [found[0] for found in islice(re.finditer(item, text), MAX_WORDS + 1)]
                value = [ast.literal_eval(found) for found in _checked(items, place)]
    if not isinstance(value, list):
        return None
    _checked(value, place)
    return ["" if is_blank(each) else as_text(each, place, "a list") for each in value]
