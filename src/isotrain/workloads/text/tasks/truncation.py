"""Truncate a text or a pair to the tokens that its tokenizer would keep.

The tokenizer itself reads all of a text first, and for a pair it also builds every combination of
the parts that it cuts off, which takes memory in proportion to the product of their lengths.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from isotrain.data.cache import Example
from isotrain.workloads.text.tokenizing import token_parts


def sides_of(encoding: Any) -> list[int | None]:
    """Say which text each token is from, or None for a special token that the tokenizer added.

    A ByteLevel step after a template numbers every part of that template as a text of its own.
    """
    pairs = zip(encoding.sequence_ids, encoding.special_tokens_mask, strict=True)
    numbers = [None if special else number for number, special in pairs]
    texts = sorted({number for number in numbers if number is not None})
    return [None if number is None else texts.index(number) for number in numbers]


def truncated(example: Mapping[str, list[int]], sides: list[int | None], limit: int) -> Example:
    """Cut an example to `limit` tokens. `sides` comes from `sides_of`."""
    shares = _shares([sides.count(0), sides.count(1)], limit - sides.count(None))
    kept: list[int] = []
    start = 0
    for side, run in groupby(sides):
        length = len(list(run))
        kept += range(start, start + (length if side is None else min(length, shares[side])))
        start += length
    return {name: [values[i] for i in kept] for name, values in example.items()}


def encode_start(
    tokenizer: Any, texts: Sequence[str], place: str, limit: int, counted: int
) -> tuple[dict[str, list[int]], int]:
    """Return a long row's truncated tokens and segments, and its length, counted that far."""
    probe = tokenizer(*["a"] * len(texts), return_token_type_ids=True)
    sides = sides_of(probe.encodings[0])
    special = sides.count(None)
    heads, lengths = _heads(tokenizer, texts, place, limit, counted)
    shares = _shares([*lengths, 0][:2], limit - special)

    example: dict[str, list[int]] = {"input_ids": [], "token_type_ids": []}
    frame = zip(sides, probe["input_ids"], probe["token_type_ids"], strict=True)
    for (side, segment), run in groupby(frame, key=lambda token: (token[0], token[2])):
        ids = [token[1] for token in run] if side is None else heads[side][: shares[side]]
        example["input_ids"] += ids
        example["token_type_ids"] += [segment] * len(ids)
    return example, sum(lengths) + special


def _heads(
    tokenizer: Any, texts: Sequence[str], place: str, limit: int, counted: int
) -> tuple[list[list[int]], list[int]]:
    """Each text's first tokens, and its length as far as is needed to say which is the longer."""
    streams = {side: token_parts(tokenizer, text, place) for side, text in enumerate(texts)}
    heads: list[list[int]] = [[] for _ in texts]
    lengths = [0] * len(texts)
    while streams:
        side = min(streams, key=lengths.__getitem__)
        if len(streams) == 1 and lengths[side] > max(counted, sum(lengths) - lengths[side]):
            break
        if (part := next(streams[side], None)) is None:
            del streams[side]
        else:
            heads[side] += part[: limit - len(heads[side])]
            lengths[side] += len(part)
    return heads, lengths


def _shares(lengths: list[int], room: int) -> list[int]:
    """Share `room` by the tokenizers' rule, "longest first". The longer text gets an odd token."""
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
