"""Read words or tags from a list, from a list written as text, or from space-separated text."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from isotrain.data.values import as_text, is_blank
from isotrain.errors import InputError

_OPENING, _CLOSING = "([\"'\u201c\u2018", ".,;:!?)]\"'\u201d\u2019"
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]"""


def words_of(value: Any, place: str) -> list[str]:
    words = _parse_list(value, place, _QUOTED)
    return as_text(value, place, "text").split() if words is None else words


def running_words_of(value: Any, place: str) -> list[str]:
    """Like `words_of`, but split punctuation from the words of plain text, as tagged corpora do."""
    if (words := _parse_list(value, place, _QUOTED)) is not None:
        return words
    words = []
    for word in as_text(value, place, "text").split():
        core = word.lstrip(_OPENING)
        stem = core.rstrip(_CLOSING)
        words += [word[: len(word) - len(core)], stem, core[len(stem) :]]
    return list(filter(None, words))


def tags_of(value: Any, place: str) -> list[str]:
    if (tags := _parse_list(value, place, rf"{_QUOTED}|-?[0-9]++(?:\.0*+(?![0-9]))?")) is not None:
        return [tag.strip() for tag in tags]
    text = as_text(value, place, "text").strip()
    if re.match(r"""\[\s*['"0-9]""", text) or re.fullmatch(r"\[[^\]]*[,\s][^\]]*\]", text):
        raise InputError(
            f"{place}: the tags look like a list, but can't be read as one. Write them as JSON, "
            "or with only spaces between them."
        )
    return text.split()


def _parse_list(value: Any, place: str, item: str) -> list[str] | None:
    """Read a list, or its text in JSON's, Python's or NumPy's form. Otherwise return None."""
    if isinstance(value, str) and (text := value.strip()).startswith("["):
        with suppress(ValueError, SyntaxError):
            if text.startswith('["'):
                with suppress(ValueError):
                    return _parse_list(json.loads(text), place, item)
            if re.fullmatch(rf"\[\s*+(?:(?:{item})[,\s]*+)*+\]", text):
                value = [ast.literal_eval(found) for found in re.findall(item, text)]
    if not isinstance(value, list):
        return None
    return ["" if is_blank(each) else as_text(each, place, "a list") for each in value]
