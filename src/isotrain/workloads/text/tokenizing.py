"""Tokenise texts of any length in bounded memory, to the tokens that a single call would give.

A tokenizer needs a hundred bytes or more for each character that it is given. So short texts go to
it in groups, and a long text in overlapping windows. Two windows are joined only where they agree
on every token in the middle of their overlap.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from isotrain.errors import InputError

Ids: TypeAlias = "array[int]"

WINDOW_CHARACTERS = 2**17
MAX_UNCUT_CHARACTERS = 4_000_000
"""The most text for one call, where no two windows agree or the tokenizer gives no positions."""
_SHIFTS = 8


def token_ids(
    tokenizer: Any, texts: Sequence[str], places: Sequence[str], most: int | None = None
) -> Iterator[Ids]:
    """Yield each text's tokens, or its first `most`. No special token is added."""
    for group in groups([len(text) for text in texts]):
        if len(texts[group.start]) > WINDOW_CHARACTERS:
            ids = array("i")
            for part in token_parts(tokenizer, texts[group.start], places[group.start]):
                ids.extend(part)
                if most is not None and len(ids) >= most:
                    break
            yield ids if most is None else ids[:most]
        else:
            for found in _only_ids(tokenizer, list(texts[group])):
                yield array("i", found if most is None else found[:most])


def groups(sizes: Sequence[int]) -> Iterator[slice]:
    """Cut texts of these sizes into groups for one call each. A long text is a group by itself."""
    start, room = 0, 8 * WINDOW_CHARACTERS
    for number, size in enumerate(sizes):
        alone = max(size, sizes[start]) > WINDOW_CHARACTERS
        if number > start and (alone or size > room):
            yield slice(start, number)
            start, room = number, 8 * WINDOW_CHARACTERS
        room -= size
    if sizes:
        yield slice(start, len(sizes))


def token_parts(tokenizer: Any, text: str, place: str) -> Iterator[list[int]]:
    """Yield a text's tokens in order, a window at a time."""
    if not tokenizer.is_fast:
        check_uncut(len(text), place)
        yield _encode(tokenizer, text)["input_ids"]
        return
    window, done = _Window.of(tokenizer, text, 0, WINDOW_CHARACTERS), 0
    while window.end < len(text):
        if found := _next_window(tokenizer, text, window):
            following, joint = found
            yield window.ids[window.index(done) : window.index(joint)]
            window, done = following, joint
        else:
            size = window.end - window.start
            check_uncut(size + 1, place)
            window = _Window.of(tokenizer, text, window.start, min(2 * size, MAX_UNCUT_CHARACTERS))
    yield window.ids[window.index(done) :]


@dataclass(frozen=True)
class _Window:
    start: int
    end: int
    ids: list[int]
    spans: list[tuple[int, int]]
    """Where each token starts and ends, counted from the window's start."""

    @classmethod
    def of(cls, tokenizer: Any, text: str, start: int, size: int) -> "_Window":
        encoded = _encode(tokenizer, text[start : start + size], return_offsets_mapping=True)
        return cls(start, start + size, encoded["input_ids"], encoded["offset_mapping"])

    def index(self, position: int) -> int:
        """The number of tokens that start before `position` in the text."""
        return bisect_left(self.spans, position - self.start, key=lambda span: span[0])

    def between(self, low: int, high: int) -> list[tuple[int, int, int]]:
        """The tokens in a part of the text. One that reaches beyond it is clipped."""
        return [
            (self.ids[i], max(self.start + first, low - 1), min(self.start + last, high))
            for i in range(max(self.index(low) - 1, 0), self.index(high))
            for first, last in [self.spans[i]]
            if self.start + last > low
        ]


def _next_window(tokenizer: Any, text: str, window: _Window) -> tuple[_Window, int] | None:
    """Return a window that continues this one, and the position at which it takes over."""
    margin = WINDOW_CHARACTERS // 64
    start, low, high = (window.end - count * margin for count in (3, 2, 1))
    # Start with a token, since a run such as 0000 is cut into tokens from its left.
    if (last := window.index(start) - 1) >= 0:
        start = max(window.start + window.spans[last][0], start - margin)
    # A tokenizer that puts a space before its input may cut such a run out of step.
    for shifted in range(start, start + _SHIFTS):
        following = _Window.of(tokenizer, text, shifted, WINDOW_CHARACTERS)
        if following.between(low, high) == window.between(low, high):
            return following, low
    return None


def _only_ids(tokenizer: Any, texts: list[str]) -> Iterable[list[int]]:
    """Skip the tokens' positions and transformers' dicts, which take up to a third of the time."""
    if not _is_plain(type(tokenizer)):
        found: list[list[int]] = _encode(tokenizer, texts)["input_ids"]
        return found
    # These are the settings that a call of `tokenizer` would make.
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return (each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False))


def _is_plain(kind: type) -> bool:
    """Whether a tokenizer hands texts to its backend as they are. Code Llama's doesn't."""
    from transformers import PreTrainedTokenizerFast

    return all(
        getattr(kind, name, None) is getattr(PreTrainedTokenizerFast, name, None)
        for name in ("__call__", "_encode_plus", "_switch_to_input_mode")
    )


def _encode(tokenizer: Any, text: str | list[str], **more: bool) -> Any:
    return tokenizer(
        text,
        add_special_tokens=False,
        return_attention_mask=False,
        return_token_type_ids=False,
        verbose=False,
        **more,
    )


def check_uncut(characters: int, place: str) -> None:
    if characters > MAX_UNCUT_CHARACTERS:
        raise InputError(
            f"{place}: this tokenizer can't take the text in parts, and it is longer than the "
            f"limit of {MAX_UNCUT_CHARACTERS:,} characters at once. Split it into several rows."
        )
