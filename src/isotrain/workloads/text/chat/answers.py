"""Work out the text that a model sees before an answer, and the text that it should then write.

The prompt is what the template gives for the earlier turns, exactly as in use. The answer comes
from a second rendering in which it is the last turn, because templates write that turn in full.
"""

import re
from dataclasses import dataclass
from itertools import takewhile

from isotrain.errors import InputError
from isotrain.workloads.text.chat.conversations import Chat
from isotrain.workloads.text.chat.messages import END_THINK, REASONING_FIELDS, THINK, Message
from isotrain.workloads.text.chat.template import MARKER, ChatTemplate

_TAGS_AND_WORDS = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Exchange:
    prompt: str
    answer: str
    """It ends with a stop token."""
    restores_reasoning: bool = False
    """True if the answer has reasoning that the template left out and the prompt asks for."""


def exchange(template: ChatTemplate, chat: Chat, turn: int) -> Exchange:
    message = chat.messages[turn]
    prompt, text, only_in_prompt = _split(template, chat, turn, message)
    reasoning, without_reasoning = _take_reasoning(message)
    opens_reasoning = prompt.rstrip().endswith(THINK)
    restores = opens_reasoning and THINK in only_in_prompt and END_THINK not in text
    if restores:
        # As in DeepSeek R1. An answer that never closed the block would be taken for reasoning.
        inline = END_THINK in message["content"]
        text = (reasoning + END_THINK if inline else f"{reasoning}\n{END_THINK}\n\n") + text
    elif reasoning and only_in_prompt.strip() and not opens_reasoning:
        # As with reasoning switched off. The prompt has gone past the place for it.
        prompt, text, _ = _split(template, chat, turn, without_reasoning)
    return Exchange(prompt, template.up_to_stop(text, message), restores and bool(reasoning))


def answer_not_found(chat: Chat) -> InputError:
    return InputError(
        f"{chat.place}: can't tell where the chat template puts an answer. Give a --chat-template "
        "that writes each message once and in order."
    )


def _split(template: ChatTemplate, chat: Chat, turn: int, message: Message) -> tuple[str, str, str]:
    """Return the prompt, the answer's text, and any end of the prompt that the turn lacks."""
    whole = template.render(chat.up_to(turn, message))
    if turn:
        prompt = template.render(chat.up_to(turn), prompt=True)
    else:  # A template can't render a chat without messages.
        marked = chat.up_to(0, {"role": "assistant", "content": MARKER})
        prompt = template.render(marked).partition(MARKER)[0]
    if whole.startswith(prompt):
        return prompt, whole[len(prompt) :], ""
    if not turn:
        raise answer_not_found(chat)

    # The template may rewrite earlier turns, so compare only what follows the last of them.
    previous = chat.messages[turn - 1]
    marked = chat.up_to(turn - 1, previous | {"content": previous["content"].rstrip() + MARKER})
    prompt_end = template.render(marked, prompt=True).rpartition(MARKER)[2]
    whole_end = template.render(marked.up_to(turn, message)).rpartition(MARKER)[2]
    if not (prompt.endswith(prompt_end) and whole.endswith(whole_end)):
        prompt_end, whole_end = prompt, whole
    pairs = zip(*map(_TAGS_AND_WORDS.finditer, (prompt_end, whole_end)), strict=False)
    shared = sum(len(a[0]) for a, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))
    return prompt, whole_end[shared:], prompt_end[shared:]


def _take_reasoning(message: Message) -> tuple[str, Message]:
    """Return an answer's reasoning, from a field or from its text, and the answer without it."""
    inline, found, content = message["content"].rpartition(END_THINK)
    field = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
    rest = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    reasoning = inline.lstrip().removeprefix(THINK).lstrip() or field
    return reasoning, rest | {"content": content.lstrip() if found else content}
