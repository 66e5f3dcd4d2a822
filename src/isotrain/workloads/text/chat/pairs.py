"""Convert a row of preference data to two chats, which should differ only in their last turn."""

import re
from dataclasses import replace
from typing import Any

from isotrain.workloads.text.chat.conversations import (
    Chat,
    is_chat,
    is_whole_chat,
    listed,
    read_chat,
)
from isotrain.workloads.text.chat.messages import role_of, says_something

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def read_pair(row: dict[str, Any], place: str, *, padded: bool = False) -> tuple[Chat, Chat]:
    """Return the chats with the chosen and the rejected answer. The row is keyed by role."""
    prompt, chosen, rejected = (as_turns(row[role]) for role in ("prompt", "chosen", "rejected"))
    request = (listed(prompt) or [])[:-1] if is_whole_chat(prompt) else prompt
    implicit, notes = prompt == chosen, []

    def read(**cells: Any) -> Chat:
        return read_chat(row | cells, place, padded=padded)

    def side(answer: Any) -> Chat:
        if holds_its_prompt(answer):
            whole, asked = read(prompt=answer), read(prompt=request).messages
            if implicit or all(turn in whole.messages for turn in asked):
                return whole
            if isinstance(prompt, str) and not is_chat(prompt):
                notes.append("with a whole chat that lacks the prompt beside it, which is not used")
                return whole
            if asked[-1] not in whole.messages:  # The answer's turns continue the prompt's.
                return read(prompt=prompt, completion=answer)
            # The answer repeats only the end of the prompt.
            turns, new = listed(answer) or [], whole.messages[::-1].index(asked[-1])
            answer = turns[len(turns) - new :]
        if request is not prompt and not implicit:
            notes.append("with an answer at the end of the prompt, which is left out")
        return read(prompt=request, completion=answer)

    good, bad = side(chosen), side(rejected)
    return replace(good, left_out=[*good.left_out, *notes]), bad


def why_unusable(chosen: Chat, rejected: Chat) -> str | None:
    """Say why the pair states no preference between two answers, as a phrase after "skipped"."""
    for chat in (chosen, rejected):
        answered = chat.answers[-1:] == [len(chat.messages) - 1]
        if not (answered and says_something(chat.messages[-1])):
            return "for lacking one of the two answers"
    if chosen.messages[:-1] != rejected.messages[:-1]:
        return "for having two chats that differ before their last answers"
    return None if chosen.messages[:-1] else "for having no prompt"


def holds_its_prompt(answer: Any) -> bool:
    """Whether a cell of an answer starts with the turns that lead up to it."""
    turns = listed(as_turns(answer))
    return bool(turns and role_of(turns[0]) not in ("assistant", None))


def as_turns(cell: Any) -> Any:
    """Split a transcript of "Human:" and "Assistant:" paragraphs. Any other cell stays as it is."""
    if not isinstance(cell, str) or not _SPEAKER.match(cell):
        return cell
    _, *parts = _SPEAKER.split(cell)
    speakers, texts = parts[::2], parts[1::2]
    if speakers[0] != "Human" or speakers[-1] != "Assistant":
        return cell
    turns = [{"role": who, "content": text} for who, text in zip(speakers, texts, strict=True)]
    # A transcript that serves as a prompt ends with the name of the one who is to answer.
    return turns if texts[-1].strip() else turns[:-1]
