"""Convert one turn of a chat, in OpenAI's or ShareGPT's form, to a message for a chat template."""

import json
import re
from dataclasses import dataclass
from typing import Any

from isotrain.data.values import as_text, excerpt, is_blank
from isotrain.errors import InputError, did_you_mean
from isotrain.workloads.text.chat.tools import from_cell, read_calls

Message = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALL = "function_call"
_ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "developer": "developer",
    "tool": "tool",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
    **dict.fromkeys(("observation", "function", "tool_response", "ipython"), "tool"),
}
# Each trainer has its own name for "learn this turn".
_LEARN_FIELDS = (
    *("weight", "train", "training", "trainable", "learn"),
    *("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
)
_SKIP_FIELDS = ("masked",)
_UNCLEAR_FIELDS = ("mask", "train_detail", "training_detail", "train_details")
MEDIA_FIELDS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_SWITCHES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


@dataclass(frozen=True)
class Turn:
    message: Message
    learn: bool | None = None
    """Whether the data says to learn this turn, or None if it doesn't say."""
    continues: bool = False
    """True for a call that has a turn of its own, and belongs to any answer just before it."""
    unused: tuple[str, ...] = ()
    """The fields of its content parts that were left out."""


def read_switch(value: Any) -> bool | None:
    """Read true, false, 1 or 0, in any spelling. Return None for any other value."""
    return _SWITCHES.get(str(value).strip().lower())


def says_something(message: Message) -> bool:
    texts = (message.get(name, "") for name in ("content", *REASONING_FIELDS))
    return "tool_calls" in message or not all(map(is_blank, texts))


def is_turn(item: Any) -> bool:
    return isinstance(item, dict) and bool(item.keys() & {"role", "from"})


def role_of(item: Any) -> str | None:
    name = item.get("role") or item.get("from") if isinstance(item, dict) else None
    role = _ROLES.get(str(name).strip().lower())
    return "assistant" if role == _CALL else role


def read_turn(item: Any, place: str) -> Turn:
    """Convert the fields that isotrain knows. The others stay in the message, for the template."""
    given = item.items() if isinstance(item, dict) else ()
    fields = {key: value for key, value in given if value not in (None, [], {})}
    role_key = "role" if "role" in fields else "from"
    content_keys = ("content", "value", "tool_calls", _CALL, "refusal", *REASONING_FIELDS)
    if role_key not in fields or item.keys().isdisjoint(content_keys):
        raise InputError(f'{place}: a message needs "role" and "content", or "from" and "value".')
    name = fields.pop(role_key)
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise InputError(
            f"{place}: unknown role {name!r}. The roles are {', '.join(_ROLES)}."
            f"{did_you_mean(str(name).strip().lower(), _ROLES)}"
        )
    if media := [key for key in MEDIA_FIELDS if fields.get(key)]:
        raise InputError(f"{place}: only text is supported. Remove the message's {media[0]!r}.")
    learn = _take_learn_flag(fields, place)

    key = next((k for k in ("content", "value", "refusal") if not is_blank(fields.get(k))), None)
    content = fields.pop(key or ("content" if "content" in fields else "value"), "")
    calls = [fields.pop(k) for k in ("tool_calls", _CALL) if not is_blank(fields.get(k))]
    if role == _CALL and not calls:
        content, call = _split_call(content)
        calls = [call]
    text, reasoning, unused = _read_content(content, role, place)
    if reasoning:
        earlier = as_text(fields.get(REASONING_FIELDS[0]), place, REASONING_FIELDS[0])
        fields[REASONING_FIELDS[0]] = earlier + reasoning
    message: Message = {"role": "assistant" if role == _CALL else role, "content": text}
    if tool_calls := [call for value in calls for call in read_calls(value, place)]:
        if message["role"] != "assistant":
            raise InputError(f"{place}: only the assistant can call a tool. Correct the role.")
        message["tool_calls"] = tool_calls
    for field, value in fields.items():
        if field in REASONING_FIELDS:
            message[field] = as_text(value, place, field)
        elif not is_blank(value):
            message[field] = value
    return Turn(message, learn, role == _CALL, unused)


def _take_learn_flag(fields: Message, place: str) -> bool | None:
    remedy = 'Give each answer "weight": 1 to learn it, or "weight": 0 to keep it as context.'
    flags = set()
    for key in [k for k in fields if k in _LEARN_FIELDS + _SKIP_FIELDS + _UNCLEAR_FIELDS]:
        if is_blank(value := fields.pop(key)):
            continue
        if (switch := read_switch(value)) is None or key in _UNCLEAR_FIELDS:
            raise InputError(
                f"{place}: can't follow {key!r}: {excerpt(value)}, because a turn is either learnt "
                f"in full or not at all. Remove that field. {remedy}"
            )
        flags.add(switch != (key in _SKIP_FIELDS))
    if len(flags) > 1:
        raise InputError(f"{place}: its fields disagree on whether to learn it. {remedy}")
    return flags.pop() if flags else None


def _split_call(content: Any) -> tuple[str, Any]:
    """In ShareGPT's form, a call is JSON, which may follow reasoning and be wrapped in tags."""
    if not isinstance(content, str) or from_cell(content) is not content:
        return "", content
    reasoning, end, rest = content.rpartition(END_THINK)
    tagged = re.fullmatch(r"\s*<tool_call>(.*)</tool_call>\s*", rest, re.DOTALL)
    return reasoning + end, re.split(r"</tool_call>\s*<tool_call>", tagged[1]) if tagged else rest


def _read_content(content: Any, role: str, place: str) -> tuple[str, str, tuple[str, ...]]:
    """Return the text, the reasoning, and the names of the parts' other fields."""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and isinstance(content, list | dict) and not all(map(_is_part, parts)):
        return json.dumps(content, ensure_ascii=False, default=str), "", ()
    if not isinstance(content, list | dict):
        return as_text(content, place, "content"), "", ()
    text, reasoning = "", ""
    unused: list[str] = []
    for part in parts:
        if isinstance(part, str):
            text += as_text(part, place, "content")
            continue
        fields = {k: v for k, v in part.items() if v not in (None, [])} if _is_part(part) else {}
        kind = fields.pop("type", "text")
        key = next((k for k in ("text", "value", "content", kind) if k in fields), None)
        if key is None or kind not in _TEXT_PARTS + _REASONING_PARTS:
            raise InputError(
                f"{place}: only text is supported, and {excerpt(part)} is not text. Write each "
                'part as {"type": "text", "text": ...}, and put calls in "tool_calls".'
            )
        words = _read_content(fields.pop(key), "", place)[0]
        if fields.keys() & {*_LEARN_FIELDS, *_SKIP_FIELDS, *_UNCLEAR_FIELDS}:
            raise InputError(
                f"{place}: a turn is either learnt in full or not at all. Remove the weights of "
                'its parts, and give the message a "weight" of 1 or 0.'
            )
        unused += fields
        text += words * (kind in _TEXT_PARTS)
        reasoning += words * (kind in _REASONING_PARTS)
    return text, reasoning, tuple(unused)


def _is_part(part: Any) -> bool:
    """Tell a content part from the data that a tool returned, which may have a "type" too."""
    if not isinstance(part, dict):
        return False
    kind = str(part.get("type"))
    media = kind.removeprefix("input_") in MEDIA_FIELDS
    return media or kind in _TEXT_PARTS + _REASONING_PARTS or part.keys() == {"text"}
