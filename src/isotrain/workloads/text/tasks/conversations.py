"""Convert prompt-completion, chat, ShareGPT and Alpaca rows to lists of messages."""

import json
from contextlib import suppress
from typing import Any

from isotrain.data.table import Rows
from isotrain.data.values import as_text, is_blank
from isotrain.errors import InputError, did_you_mean

Message = dict[str, str]

_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}


def conversation(rows: Rows, position: int) -> list[Message]:
    """Make a row's messages from its prompt and any input, history, system and completion."""
    row, place = {role: v[position] for role, v in rows.columns.items()}, rows.places[position]
    messages = _messages(row["prompt"], place)
    if messages is None:
        request = as_text(row["prompt"], place, "prompt")
        if not is_blank(row.get("input")):
            request += "\n\n" + as_text(row["input"], place, "input")
        messages = [*_history(row.get("history"), place), {"role": "user", "content": request}]
    if not is_blank(row.get("system")) and all(m["role"] != "system" for m in messages):
        messages.insert(0, {"role": "system", "content": as_text(row["system"], place, "system")})
    if (answers := _messages(row.get("completion"), place)) is not None:
        messages += answers
    elif not is_blank(row.get("completion")):
        answer = as_text(row["completion"], place, "completion")
        messages.append({"role": "assistant", "content": answer})
    return messages


def _messages(value: Any, place: str) -> list[Message] | None:
    """Parse a list of messages. Return None if `value` is something else."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        # In a CSV file, a list of messages is JSON in a cell.
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if parsed and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in parsed):
                value = parsed
    if not isinstance(value, list):
        return None
    return [_message(item, f"{place}, message {n}") for n, item in enumerate(value, 1)]


def _message(item: Any, place: str) -> Message:
    if isinstance(item, dict) and (item.get("tool_calls") or item.get("function_call")):
        raise InputError(f"{place}: tool calls aren't supported. Write the call out as content.")
    role_key, content_key = "role", "content"
    if isinstance(item, dict) and item.get("role") is None:
        role_key, content_key = "from", "value"
    if not isinstance(item, dict) or item.get(role_key) is None or content_key not in item:
        raise InputError(f'{place}: a message needs "role" and "content", or "from" and "value".')
    role = str(item[role_key]).strip().lower()
    if role not in _ROLES:
        raise InputError(
            f"{place}: unknown role {item[role_key]!r}. The roles are {', '.join(_ROLES)}."
            f"{did_you_mean(role, _ROLES)}"
        )
    content = item[content_key]
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise InputError(f"{place}: only text is supported. Remove the message's other parts.")
        content = "".join(as_text(part.get("text"), place, content_key) for part in content)
    return {"role": _ROLES[role], "content": as_text(content, place, content_key)}


def _history(value: Any, place: str) -> list[Message]:
    """Parse Alpaca's history column, which holds the earlier turns."""
    if is_blank(value):
        return []
    if not isinstance(value, list) or not all(isinstance(t, list) and len(t) == 2 for t in value):
        raise InputError(f"{place}: history must be a list of [request, answer] pairs.")
    return [
        {"role": role, "content": as_text(content, place, "history")}
        for turn in value
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]
