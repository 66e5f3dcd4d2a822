"""Run a model's chat template, and find out from small probes what that template expects."""

import json
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import count, product
from typing import Any

from isotrain.errors import InputError
from isotrain.models.source import first_line
from isotrain.system.overrides import replaced
from isotrain.workloads.text.chat.builtin import suitable_builtin
from isotrain.workloads.text.chat.conversations import Chat
from isotrain.workloads.text.chat.messages import END_THINK, THINK, Message
from isotrain.workloads.text.tokenizing import Ids, token_ids

MARKER = "\ue000here\ue001"
FIXED_DATE = datetime(2025, 1, 1)
"""Some templates write today's date, which would make tomorrow's data different."""

_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": MARKER}
_FUNCTION = {"name": "look_up", "arguments": {"word": "quince"}}
_PARAMETERS = {"word": {"type": "string", "description": "A word."}}
_TOOL = {
    "name": "look_up",
    "description": "Look a word up.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["word"]},
}


class _FixedClock:
    @staticmethod
    def now() -> datetime:
        return FIXED_DATE


@dataclass(frozen=True)
class _CallStyle:
    """What a template needs in order to write a tool call and its result."""

    links: bool = False
    """Each call needs an id, and each result needs that id and the tool's name."""
    short_ids: bool = False
    """Ids must have nine letters and digits, as in Mistral's templates."""
    arguments_as_text: bool = False


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        probe = Chat([_QUESTION, _ANSWER], "A one-turn conversation")
        _, found, self._ending = str(self._apply(probe)).partition(MARKER)
        if not found:
            raise InputError("The chat template leaves the answer out. Check --chat-template.")
        added = tokenizer.added_tokens_decoder.values()
        written = [str(t) for t in added if str(t).strip() and str(t) in self._ending]
        self.stop_token: str = min(
            written, key=lambda t: (self._ending.index(t), -len(t)), default=tokenizer.eos_token
        )
        """The token that ends an answer: the template's own, or else the tokenizer's end token."""
        self._special = tuple(str(token) for token in added if token.special)

    @property
    def remedy(self) -> str:
        name = suitable_builtin(self.tokenizer)
        return f"give a template that writes them, such as --chat-template {name}"

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in str(self.tokenizer.chat_template)

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the model starts to write its answer."""
        text: str = self._apply(self._adapted(chat), prompt=prompt)
        return text

    def prompt_ids(self, chat: Chat) -> Ids:
        """The tokens that a model is given, by isotrain or any other program, to answer `chat`."""
        return next(token_ids(self.tokenizer, [self.render(chat, prompt=True)], [chat.place]))

    def up_to_stop(self, turn: str, message: Message) -> str:
        """Cut an answer's text after its stop token. Add that token if the template writes none."""
        before_stop, found, _ = self._ending.partition(self.stop_token)
        body = turn.removesuffix(self._ending)
        if found and body != turn:
            return body + before_stop + self.stop_token
        return body.rstrip() if self._own_stop(body, message) else body + self.stop_token

    def _own_stop(self, turn: str, message: Message) -> str | None:
        """The token that already ends a turn. A call may end with its own, as in gpt-oss."""
        special = [t for t in self._special if not t.startswith("</")]  # Not a closing tag.
        candidates = [self.stop_token, *(special if message.get("tool_calls") else ())]
        return next((token for token in candidates if turn.rstrip().endswith(token)), None)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a written answer and a tool call."""
        call = _probe_with_call(None).up_to(2)
        text = self._try(self._adapted(call))
        own = self._own_stop(self.up_to_stop(text, call.messages[1]), call.messages[1])
        return list(dict.fromkeys([self.stop_token, own or self.stop_token]))

    @cached_property
    def misreads_think_tags(self) -> bool:
        """Whether it has its own place for reasoning, and yet copies tagged reasoning as text."""

        def answer(**fields: str) -> str:
            return self._try(Chat([_QUESTION, _ANSWER | fields], ""))

        tagged = f"{THINK}quince{END_THINK}"
        without, from_field = answer(), answer(reasoning_content="quince")
        copies = answer(content=tagged + MARKER) == without.replace(MARKER, tagged + MARKER)
        has_place = "quince" in from_field and (END_THINK in without or END_THINK not in from_field)
        return copies and has_place

    def _adapted(self, chat: Chat) -> Chat:
        if any(m["role"] == "developer" for m in chat.messages) and not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m
                        for m in chat.messages]  # fmt: skip
            chat = replace(chat, messages=messages)
        has_calls = any("tool_calls" in message for message in chat.messages)
        return _in_style(chat, self._call_style) if has_calls else chat

    @cached_property
    def _knows_developer(self) -> bool:
        developer = {"role": "developer", "content": MARKER}
        return MARKER in self._try(Chat([developer, _QUESTION], ""), prompt=True)

    @cached_property
    def _call_style(self) -> _CallStyle:
        for links, short_ids, as_text in product((False, True), repeat=3):
            style = _CallStyle(links, short_ids, as_text)
            probes = [_in_style(_probe_with_call(id_), style) for id_ in (None, "call_" + "1" * 24)]
            # A template that expects text prints an object in Python's notation, which isn't JSON.
            if all("quince" in text and "{'word'" not in text for text in map(self._try, probes)):
                return style
        return _CallStyle()

    def _try(self, chat: Chat, *, prompt: bool = False) -> str:
        try:
            return str(self._apply(chat, prompt=prompt))
        except InputError:
            return ""

    def _apply(self, chat: Chat, *, prompt: bool = False) -> Any:
        from transformers.utils import chat_template_utils

        try:
            # transformers passes only plain data to a template, so it can't be given a function.
            with replaced(chat_template_utils, "datetime", _FixedClock):
                return self.tokenizer.apply_chat_template(
                    chat.messages,
                    tools=chat.tools or None,
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **chat.variables,
                )
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{chat.place}: the chat template failed: {first_line(error)}. Correct the "
                f"messages, or {self.remedy}."
            ) from None


def _probe_with_call(call_id: str | None) -> Chat:
    call = {"type": "function", "function": _FUNCTION} | ({"id": call_id} if call_id else {})
    result = {"role": "tool", "content": "A fruit."} | (
        {"tool_call_id": call_id} if call_id else {}
    )
    messages: list[Message] = [_QUESTION, _ANSWER | {"content": "", "tool_calls": [call]}, result]
    return Chat([*messages, _ANSWER], "", tools=[{"type": "function", "function": _TOOL}])


def _in_style(chat: Chat, style: _CallStyle) -> Chat:
    if style == _CallStyle():
        return chat
    messages, numbers = [], count(1)
    unanswered: list[tuple[Any, Message]] = []
    for message in chat.messages:
        if given := message.get("tool_calls"):
            calls = [_call_in_style(call, next(numbers), style) for call in given]
            unanswered = [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and style.links and unanswered:
            ids = [given_id for given_id, _ in unanswered]
            wanted = message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        messages.append(message)
    return replace(chat, messages=messages)


def _call_in_style(call: Message, number: int, style: _CallStyle) -> Message:
    given = str(call.get("id", ""))
    fits = len(given) == 9 and given.isalnum() if style.short_ids else given
    if style.links and not fits:
        call = call | {"id": f"call{number:05}"}
    if style.arguments_as_text:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        call = call | {"function": call["function"] | {"arguments": text}}
    return call
