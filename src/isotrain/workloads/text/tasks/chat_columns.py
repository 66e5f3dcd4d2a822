"""Choose the columns of chat, ShareGPT, Alpaca and prompt-completion data."""

from typing import Any

from isotrain.data.columns import find_column
from isotrain.workloads.text.chat.conversations import is_chat, is_whole_chat
from isotrain.workloads.text.chat.tools import from_cell
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.preferences import find_pair, refuse_pairs, verdict_column

_CHAT_NAMES = ("messages", "conversations", "conversation")
_REQUEST_NAMES = ("prompt", "instruction", "question", "query", "problem", "input")
_PROMPT_NAMES = _CHAT_NAMES + _REQUEST_NAMES
_COMPLETION_NAMES = ("completion", "output", "response", "answer", "solution")
_OPTIONAL_NAMES = {
    "system": ("system", "system_prompt"),
    "input": ("input", "context"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_ALPACA_ONLY = ("input", "history")


def has_answers(guesser: ColumnGuesser) -> bool:
    prompt = guesser.find("prompt", _PROMPT_NAMES, "messages")
    completion = guesser.by_name("completion", _COMPLETION_NAMES)
    return prompt is not None and (_holds_chats(guesser, prompt) or completion is not None)


def choose(guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
    completion = guesser.by_name("completion", _COMPLETION_NAMES)
    taken, whole = [completion] if completion else [], _whole_chat_columns(guesser)
    if "completion" in guesser.named and guesser.by_name("prompt", _REQUEST_NAMES):
        taken += whole  # They have their answers already.
    taken += filter(None, find_pair(guesser))  # A rejected answer is never the prompt.
    if labelled:
        refuse_pairs(guesser, "sft")
    prompt = (
        (None if labelled else guesser.named.get("text"))
        or guesser.find("prompt", _PROMPT_NAMES, "messages", taken)
        or guesser.require("prompt", (), "text", taken)
    )
    columns, chats = {"prompt": prompt}, _holds_chats(guesser, prompt)
    if labelled and (not chats or (completion and prompt not in whole)):
        columns["completion"] = guesser.require("completion", _COMPLETION_NAMES, "text", [prompt])
    if labelled and (verdict := verdict_column(guesser)):
        columns["verdict"] = verdict
    for role, names in _OPTIONAL_NAMES.items():
        found = next(filter(None, (find_column(guesser.table, name) for name in names)), None)
        if not found or found in (prompt, completion) or (chats and role in _ALPACA_ONLY):
            continue
        if role != "tools" or chats or _holds_objects(guesser.first_values(found)):
            columns[role] = found
    return columns


def has_chat_name(column: str) -> bool:
    return column.strip().lower() in _CHAT_NAMES


def _holds_chats(guesser: ColumnGuesser, column: str) -> bool:
    values = guesser.samples[column]
    return has_chat_name(column) or guesser.kinds[column] == "messages" or any(map(is_chat, values))


def _whole_chat_columns(guesser: ColumnGuesser) -> list[str]:
    """The columns of chats that need no completion. One called "prompt" always takes one."""
    return [
        name
        for name, values in guesser.samples.items()
        if name.strip().lower() != "prompt" and values and all(map(is_whole_chat, values))
    ]


def _holds_objects(values: list[Any]) -> bool:
    cells = (cell if isinstance(cell, list) else [cell] for cell in map(from_cell, values))
    return any(isinstance(from_cell(item), dict) for items in cells for item in items)
