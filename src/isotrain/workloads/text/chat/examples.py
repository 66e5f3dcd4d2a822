"""Turn a chat into examples in which each answer follows exactly the prompt that it has in use.

One example holds several answers if each prompt begins with the prompt and the answer before it.
Where the template rewrites earlier turns, such as by dropping their reasoning, a new one starts.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Any

from isotrain.workloads.text.chat import coverage
from isotrain.workloads.text.chat.answers import exchange
from isotrain.workloads.text.chat.conversations import Chat
from isotrain.workloads.text.chat.messages import END_THINK, REASONING_FIELDS, THINK
from isotrain.workloads.text.chat.template import ChatTemplate
from isotrain.workloads.text.tokenizing import Ids, token_ids


@dataclass(frozen=True)
class ChatExample:
    ids: Ids
    learnt: bytes
    """For each token, 1 if it is part of an answer, and otherwise 0."""


@dataclass
class _Text:
    """The text of one example. Its pieces are context and an answer, in turn."""

    turns: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)


def make_examples(
    template: ChatTemplate, chat: Chat, limit: int
) -> tuple[list[ChatExample], list[str]]:
    """Return the examples, and phrases for what they lack. Past `limit` tokens, they have gaps."""
    texts, notes = _texts(template, chat, limit)
    examples = [example for text in texts for example in _tokenized(template, chat, text)]
    notes += coverage.left_out(template, chat, [text.turns[-1] for text in texts])
    if chat.answers[-1] < len(chat.messages) - 1:
        notes.append("with turns after the last answer to learn, which are left out")
    if len(examples) > 1:
        notes.append("made into several examples, so that each answer has the prompt it has in use")
    return examples, notes


def _texts(template: ChatTemplate, chat: Chat, limit: int) -> tuple[list[_Text], list[str]]:
    texts: list[_Text] = []
    so_far, notes, full, measured = "", [], False, limit
    for turn in chat.answers:
        # Rendering takes time for each answer, so skip those that the limit is sure to cut off.
        if full and turn != chat.answers[-1]:
            continue
        step = exchange(template, chat, turn)
        if not texts or not step.prompt.startswith(so_far):
            texts.append(_Text())
            so_far = ""
        texts[-1].turns.append(turn)
        texts[-1].pieces += [step.prompt[len(so_far) :], step.answer]
        so_far = step.prompt + step.answer
        # Later prompts may lack the reasoning in this one, but they have the rest.
        lasting = step.prompt[: max(0, len(step.prompt) - _open_reasoning(chat, turn))]
        if len(lasting) > 2 * measured:
            measured = len(lasting)
            (ids,) = token_ids(template.tokenizer, [lasting], [chat.place], 2 * limit + 1)
            full = len(ids) + template.tokenizer.num_special_tokens_to_add() > 2 * limit
        if step.restores_reasoning:
            notes.append(
                "with reasoning that the chat template drops, but that is learnt because the "
                "template's prompt opens a reasoning block"
            )
        content = chat.messages[turn]["content"]
        if END_THINK in content and template.misreads_think_tags:
            notes.append(
                f"with reasoning in {THINK} tags, which the chat template copies into the answer, "
                "because it takes reasoning only from the field 'reasoning_content'"
            )
        if template.stop_token in content:
            notes.append(f"with {template.stop_token} in an answer, where the model will stop")
    return texts, notes


def _open_reasoning(chat: Chat, turn: int) -> int:
    """The characters that the assistant wrote between the last user's message and `turn`."""
    recent = takewhile(lambda message: message["role"] != "user", reversed(chat.messages[:turn]))
    own = (message for message in recent if message["role"] == "assistant")
    return sum(len(m.get(name, "")) for m in own for name in ("content", *REASONING_FIELDS))


def _tokenized(template: ChatTemplate, chat: Chat, text: _Text) -> Iterator[ChatExample]:
    *earlier, answer = _tokenize_pieces(template.tokenizer, text.pieces, chat.place)
    joined = array("i", b"".join(earlier))
    prompt = template.prompt_ids(chat.up_to(text.turns[-1])) if text.turns[-1] else joined
    if prompt == joined:
        learnt = b"".join(bytes([number % 2]) * len(ids) for number, ids in enumerate(earlier))
        yield ChatExample(prompt + answer, learnt + b"\1" * len(answer))
    elif len(text.turns) == 1:
        yield ChatExample(prompt + answer, b"\0" * len(prompt) + b"\1" * len(answer))
    else:
        # In a later prompt, an answer's first token merges with the text before it.
        for number, turn in enumerate(text.turns):
            pieces = ["".join(text.pieces[: 2 * number + 1]), text.pieces[2 * number + 1]]
            yield from _tokenized(template, chat, _Text([turn], pieces))


def _tokenize_pieces(tokenizer: Any, pieces: list[str], place: str) -> list[Ids]:
    """Tokenise each piece after the one before it, or alone if a token would span both.

    A prompt's last token must not merge with the answer's first, because in use the prompt is
    tokenised alone.
    """
    pairs = [first + second for first, second in pairwise(pieces)]
    # The template writes any start token itself.
    ids = list(token_ids(tokenizer, pieces + pairs, [place] * (len(pieces) + len(pairs))))
    alone, together = ids[: len(pieces)], ids[len(pieces) :]
    return [alone[0]] + [
        both[len(previous) :] if both[: len(previous)] == previous else own
        for previous, own, both in zip(alone, alone[1:], together, strict=False)
    ]
