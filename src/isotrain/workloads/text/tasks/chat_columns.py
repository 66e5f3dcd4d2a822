"""Choose the columns of chat, ShareGPT, Alpaca, prompt-completion and preference data."""

from typing import Any

from isotrain.data.columns import find_column, list_names
from isotrain.errors import InputError
from isotrain.workloads.text.chat.conversations import is_chat, is_whole_chat
from isotrain.workloads.text.chat.pairs import holds_its_prompt
from isotrain.workloads.text.chat.tools import from_cell
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.preferences import (
    better_answers_advice,
    find_pair,
    refuse_pairs,
    verdict_column,
)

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
    return columns | _optional_columns(guesser, prompt, [completion])


def choose_pairs(guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
    """If the answers are whole chats and have no prompt beside them, the chosen one gives it."""
    good, bad = find_pair(guesser)
    if not labelled and (bad is None or "text" in guesser.named):
        return choose(guesser, labelled=False)
    if bad is None:
        bad = _require_answers(guesser, "rejected")
    whole = [name for name in _whole_chat_columns(guesser) if name != bad]
    # Some formats add only a column of rejected answers to a row for sft.
    good = good or guesser.by_name("chosen", _COMPLETION_NAMES) or next(iter(whole), None)
    if good is None:
        good = _require_answers(guesser, "chosen")
    if good == bad:
        raise InputError(
            f"The column {good!r} of {guesser.table.name} can't hold both the chosen and the "
            "rejected answers. Name two columns, with --chosen-column and --rejected-column."
        )
    prompt = guesser.by_name("prompt", _PROMPT_NAMES, [good, bad, *whole])
    if prompt is None and any(map(holds_its_prompt, guesser.first_values(good))):
        prompt = good
    if prompt is None:
        advice = f" {better_answers_advice(guesser)}"
        taken = [good, bad]
        prompt = guesser.find("prompt", (), "messages", taken)
        prompt = prompt or guesser.require("prompt", (), "text", taken, advice)
    answers = {"chosen": good, "rejected": bad} if labelled else {}
    return {"prompt": prompt} | answers | _optional_columns(guesser, prompt, [good, bad])


def _require_answers(guesser: ColumnGuesser, role: str) -> str:
    if found := guesser.by_name(role, [role]):
        return found
    raise InputError(
        f"dpo learns from a chosen and a rejected answer to each prompt, and {guesser.table.name} "
        f"has no column of {role} answers. Its columns are {list_names(guesser.table.columns)}. "
        f"Name it with --{role}-column, or give --task sft for rows that have one answer."
    )


def _optional_columns(
    guesser: ColumnGuesser, prompt: str, answers: list[str | None]
) -> dict[str, str]:
    columns, chats = {}, _holds_chats(guesser, prompt)
    for role, names in _OPTIONAL_NAMES.items():
        found = next(filter(None, (find_column(guesser.table, name) for name in names)), None)
        if not found or found in (prompt, *answers) or (chats and role in _ALPACA_ONLY):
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
