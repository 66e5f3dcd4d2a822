"""Check that each piece of a chat reaches the text that the template writes.

A search for the text itself would miss what a template escapes or reformats, and would find a
short text such as "4" in the wrong place. So the chat is rendered once more, with a numbered mark
at both ends of each piece.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from isotrain.errors import InputError
from isotrain.workloads.text.chat.answers import answer_not_found, exchange
from isotrain.workloads.text.chat.conversations import Chat
from isotrain.workloads.text.chat.messages import END_THINK, REASONING_FIELDS, THINK, Message
from isotrain.workloads.text.chat.template import ChatTemplate

_MARK = re.compile(r"7319(\d{8})8246")  # Digits survive escaping and changes of case.
_TEXT_BETWEEN_TAGS = re.compile(r"(<[^<>\s]*>)|(?:[^<]++|(?!<[^<>\s]*>)<)++", re.DOTALL)
_READ_FIELDS = {"role", "content", "tool_calls", *REASONING_FIELDS}
_LINKS = {"name", "tool_call_id"}
_CALL_FIELDS = {"id", "index", "type", "function", "name", "arguments"}
_CONTENT = {
    "system": "a system message",
    "developer": "a developer message",
    "user": "a user's message",
    "assistant": "an assistant's text",
    "tool": "a tool's result",
}
_CALL = "a tool call"
_ESSENTIAL = {_CONTENT["user"], _CONTENT["assistant"], _CONTENT["tool"], _CALL}
"""Without these, an answer would be learnt for another question, or would be another answer."""


@dataclass(frozen=True)
class _Piece:
    turn: int
    what: str


def left_out(template: ChatTemplate, chat: Chat, last_turns: Sequence[int]) -> list[str]:
    """Name what the examples that end at `last_turns` lack. Refuse the row if it is essential.

    An example answers for the turns since the one before it. It may lack parts of older turns,
    since the model will not see them in use either.
    """
    marks, phrases, first = _Marks(chat), [], 0
    for last in last_turns:
        rendered = exchange(template, marks.chat, last)
        if any(marks.pieces[n].turn not in (last, -1) for n in marks.found(rendered.answer)):
            raise answer_not_found(chat)
        found = marks.found(rendered.prompt + rendered.answer)
        phrases += marks.missing(found, range(first or -1, last + 1), template, _ESSENTIAL)
        first = last + 1
    return phrases + _unused_fields(template, chat, last_turns) + _unused_variables(template, chat)


def left_out_of_prompt(template: ChatTemplate, chat: Chat) -> list[str]:
    marks = _Marks(chat)
    found = marks.found(template.render(marks.chat, prompt=True))
    # Templates usually drop earlier reasoning, and some keep only the recent messages.
    lost = marks.missing(found, range(-1, len(chat.messages)), template, {_CALL, _CONTENT["tool"]})
    return [phrase for phrase in lost if "reasoning" not in phrase] + _unused_variables(
        template, chat
    )


class _Marks:
    """A copy of a chat with its pieces marked. The tools count as turn -1."""

    def __init__(self, chat: Chat) -> None:
        self.pieces: list[_Piece] = []
        messages = [self._message(turn, message) for turn, message in enumerate(chat.messages)]
        self.chat = replace(chat, messages=messages, tools=list(map(self._tool, chat.tools)))
        self._numbers: dict[int, dict[str, set[int]]] = {}
        for number, piece in enumerate(self.pieces):
            self._numbers.setdefault(piece.turn, {}).setdefault(piece.what, set()).add(number)

    def found(self, text: str) -> set[int]:
        return {n for n in map(int, _MARK.findall(text)) if n < len(self.pieces)}

    def missing(
        self, found: set[int], turns: range, template: ChatTemplate, essential: set[str]
    ) -> list[str]:
        phrases = []
        for turn in turns:
            for what, numbers in self._numbers.get(turn, {}).items():
                if numbers <= found:
                    continue
                whole = what == _CALL or numbers.isdisjoint(found)
                if whole and what in essential:
                    raise InputError(
                        f"{self.chat.place}: the chat template leaves out {what}, which changes "
                        f"what the row means. Remove such messages, or {template.remedy}."
                    )
                part = "" if whole else "partly "
                phrases.append(f"with {what} that the chat template {part}drops")
        return phrases

    def _mark(self, turn: int, what: str) -> str:
        self.pieces.append(_Piece(turn, what))
        return f"7319{len(self.pieces) - 1:08}8246"

    def _text(self, text: str, turn: int, what: str) -> str:
        """Mark the text between tags, because a template may cut a message at one."""

        def marked(match: re.Match[str]) -> str:
            inner = match[0].strip()
            if match[1] or not inner:
                return match[0]
            ends = self._mark(turn, what), self._mark(turn, what)
            return match[0].replace(inner, inner.join(ends), 1)

        result = _TEXT_BETWEEN_TAGS.sub(marked, text)
        if result == text and text.strip():  # It is all tags.
            return text.replace(text.strip(), text.strip() + self._mark(turn, what), 1)
        return result

    def _message(self, turn: int, message: Message) -> Message:
        marked, role, content = dict(message), message["role"], message["content"]
        reasoning, end = "", ""
        if role == "assistant":
            reasoning, end, content = content.rpartition(END_THINK)
            if reasoning.strip() not in ("", THINK):
                reasoning = self._text(reasoning, turn, "reasoning")
        what = "text beside a tool call" if "tool_calls" in message else _CONTENT[role]
        marked["content"] = reasoning + end + self._text(content, turn, what)
        texts = {message[name] for name in REASONING_FIELDS if name in message}
        with_marks = {text: self._text(text, turn, "reasoning") for text in sorted(texts)}
        marked |= {name: with_marks[message[name]] for name in REASONING_FIELDS if name in message}
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(turn, call) for call in message["tool_calls"]]
        return marked

    def _call(self, turn: int, call: Message) -> Message:
        function = call["function"]
        arguments = {key: self._mark(turn, _CALL) for key in function["arguments"]}
        name = function["name"] + self._mark(turn, _CALL)
        return call | {"function": function | {"name": name, "arguments": arguments}}

    def _tool(self, tool: Message) -> Message:
        function: dict[str, Any] = dict(tool["function"])
        function["name"] += self._mark(-1, "tools")
        if function.get("description"):
            function["description"] = str(function["description"]) + self._mark(-1, "tools")
        return tool | {"function": function}


def _unused_fields(template: ChatTemplate, chat: Chat, last_turns: Sequence[int]) -> list[str]:
    """Name the fields that isotrain doesn't know, if the text is the same without them."""
    fields = {
        (message["role"], name): last
        for last in reversed(last_turns)
        for message in chat.messages[: last + 1]
        for name in _other_fields(message)
    }
    phrases = []
    for (role, name), last in fields.items():
        messages = [_without(m, name) if m["role"] == role else m for m in chat.messages]
        try:
            bare = exchange(template, replace(chat, messages=messages), last)
        except InputError:
            continue  # The template can't do without the field.
        if bare == exchange(template, chat, last):
            phrases.append(f"with the field {name!r}, which the chat template doesn't use")
    return phrases


def _other_fields(message: Message) -> list[str]:
    known = _READ_FIELDS | (_LINKS if message["role"] == "tool" else set())
    in_calls = [k for call in message.get("tool_calls", []) for k in call | call["function"]]
    return [k for k in message if k not in known] + [k for k in in_calls if k not in _CALL_FIELDS]


def _without(message: Message, name: str) -> Message:
    def bare(fields: Message) -> Message:
        return {key: value for key, value in fields.items() if key != name}

    if name in _CALL_FIELDS or "tool_calls" not in message:
        return bare(message)
    calls = [bare(call) | {"function": bare(call["function"])} for call in message["tool_calls"]]
    return bare(message) | {"tool_calls": calls}


def _unused_variables(template: ChatTemplate, chat: Chat) -> list[str]:
    source = str(template.tokenizer.chat_template)
    unused = (name for name in chat.variables if not re.search(rf"\b{re.escape(name)}\b", source))
    return [f"with the setting {name!r}, which the chat template doesn't have" for name in unused]
