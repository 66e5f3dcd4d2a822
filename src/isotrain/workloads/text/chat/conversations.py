"""Convert a prompt-completion, chat, ShareGPT or Alpaca row to a `Chat`."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from isotrain.data.values import as_text, excerpt, is_blank
from isotrain.errors import InputError
from isotrain.workloads.text.chat.messages import (
    REASONING_FIELDS,
    Message,
    Turn,
    is_turn,
    read_turn,
    role_of,
)
from isotrain.workloads.text.chat.tools import Json, from_cell, read_tools, without_nulls

_LOOKS_LIKE_TURNS = re.compile(
    r"""\s*\[\s*\{.*?['"](role|from)['"]:\s*['"](user|human|system)['"]"""
)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    place: str
    answers: list[int] = field(default_factory=list)
    """The positions of the messages to learn."""
    tools: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)
    """The row's settings for the template, such as `enable_thinking`."""
    left_out: list[str] = field(default_factory=list)
    """What the row has and the chat doesn't, each as a phrase that follows "3 rows"."""

    def up_to(self, stop: int, *more: Message) -> "Chat":
        return replace(self, messages=[*self.messages[:stop], *more])


def read_chat(
    row: dict[str, Any], place: str, *, whole_chats: bool = False, padded: bool = False
) -> Chat:
    """Read a row that is keyed by role.

    With `whole_chats`, a prompt that ends in an answer needs no completion. `padded` says that the
    row's nulls stand for missing keys, as in Parquet.
    """
    left_out = []
    if _is_request(row["prompt"]):
        row = row | {"prompt": row["prompt"]["messages"], "tools": row["prompt"].get("tools")}
    cells = [listed(row.get(role)) for role in ("prompt", "completion")]
    # A user's turn with a place for calls shows that the row once went through such a format.
    padded |= any(
        isinstance(item, dict) and item.get("role") == "user" and "tool_calls" in item
        for item in cells[0] or []
    )
    turns, completion = (_turns(cell, place, padded=padded) for cell in cells)
    if cells[0] is None:
        request = as_text(row["prompt"], place, "prompt")
        if _LOOKS_LIKE_TURNS.match(request) and from_cell(request) is request:
            raise InputError(
                f"{place}: the prompt looks like a list of messages, but it is not valid JSON. "
                "Write such a cell with json.dumps, or save the data as JSON Lines."
            )
        if not is_blank(row.get("input")):
            request += "\n\n" + as_text(row["input"], place, "input")
        turns = [*_history(row.get("history"), place), _turn("user", request)]
    if cells[1] is None and not is_blank(row.get("completion")):
        completion = [_turn("assistant", as_text(row["completion"], place, "completion"))]

    if completion and whole_chats and turns and turns[-1].message["role"] == "assistant":
        left_out.append("with a whole chat, so the completion beside it is not used")
        completion = []
    if completion[: len(turns)] == turns:  # The completion is the whole chat.
        completion = completion[len(turns) :]
    answered = not whole_chats and "completion" in row
    if cells[0] is not None and (completion or answered):
        turns = [replace(turn, learn=turn.learn or False) for turn in turns]
    turns += completion

    if not is_blank(row.get("system")):
        system = _turn("system", as_text(row["system"], place, "system"))
        own = [t.message["content"] for t in turns if t.message["role"] in ("system", "developer")]
        if not own:
            turns.insert(0, system)
        elif system.message["content"] not in own:
            left_out.append("with a system message of its own, so the system column is not used")
    if any(turn.learn and turn.message["role"] != "assistant" for turn in turns):
        left_out.append("with a turn that is marked to be learnt, but is not the assistant's")
    left_out += [f"with the unused field {name!r} in a part" for t in turns for name in t.unused]
    answers = [n for n, turn in enumerate(turns) if turn.message["role"] == "assistant"]
    return Chat(
        [turn.message for turn in turns],
        place,
        [n for n in answers if turns[n].learn is not False],
        read_tools(row.get("tools"), place, padded=padded),
        _variables(row.get("chat_template_kwargs"), place),
        left_out,
    )


def is_whole_chat(cell: Any) -> bool:
    """Whether a cell holds both a request and, as its last turn, the answer."""
    items = listed(cell) or []
    return len(items) > 1 and role_of(items[0]) is not None and role_of(items[-1]) == "assistant"


def is_chat(cell: Any) -> bool:
    return any(map(is_turn, listed(cell) or []))


def _is_request(cell: Any) -> bool:
    """OpenAI's preference files keep the prompt's messages and tools in one object."""
    return isinstance(cell, dict) and isinstance(cell.get("messages"), list)


def _turn(role: str, content: str) -> Turn:
    return Turn({"role": role, "content": content})


def listed(cell: Any) -> list[Any] | None:
    """Return a cell's turns, or None if it holds text."""
    if isinstance(cell, str):
        # In a CSV file, a list of messages is JSON in a cell. Any other JSON is the user's text.
        parsed = from_cell(cell)
        return parsed if isinstance(parsed, list) and parsed and all(map(is_turn, parsed)) else None
    return [cell] if is_turn(cell) else cell if isinstance(cell, list) else None


def _turns(items: list[Any] | None, place: str, *, padded: bool) -> list[Turn]:
    turns: list[Turn] = []
    for number, item in enumerate(items or [], 1):
        if padded and isinstance(item, dict):
            item = item | without_nulls(item)
        turn = read_turn(item, f"{place}, message {number}")
        if turn.continues and turns and _can_continue(turns[-1], turn):
            first = turns.pop()
            calls = first.message.get("tool_calls", []) + turn.message["tool_calls"]
            turn = replace(first, message=turn.message | first.message | {"tool_calls": calls})
        turns.append(turn)
    return turns


def _can_continue(answer: Turn, call: Turn) -> bool:
    has_text = any(call.message.get(key) for key in ("content", *REASONING_FIELDS))
    same_weight = (answer.learn is False) == (call.learn is False)
    return answer.message["role"] == "assistant" and same_weight and not has_text


def _history(value: Any, place: str) -> list[Turn]:
    """Parse Alpaca's history column, which holds the earlier turns."""
    if is_blank(value):
        return []
    if is_chat(value):
        return _turns(listed(value), place, padded=False)
    value = from_cell(value)
    if not isinstance(value, list) or not all(isinstance(t, list) and len(t) == 2 for t in value):
        raise InputError(f"{place}: history must be a list of [request, answer] pairs.")
    return [
        _turn(role, as_text(content, place, "history"))
        for turn in value
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def _variables(value: Any, place: str) -> Json:
    variables = {} if is_blank(value) else without_nulls(from_cell(value))
    if not isinstance(variables, dict):
        raise InputError(
            f"{place}: chat_template_kwargs is {excerpt(value)}. Write it as an object, such as "
            '{"enable_thinking": false}.'
        )
    return variables
