"""Tokenise a conversation with any chat template, and mark the tokens of the answers.

Few templates mark their answers, so each answer is located by rendering the conversation with a
marker in its place.
"""

from datetime import datetime
from itertools import pairwise
from typing import Any

from isotrain.errors import InputError
from isotrain.models.source import first_line
from isotrain.workloads.text.tasks.conversations import Message

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
_MARKER = "\ue000answer\ue001"
_FIXED_DATE = datetime(2025, 1, 1)


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        probe = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARKER}]
        _, found, ending = self._render(probe, "A one-turn conversation").partition(_MARKER)
        if not found:
            raise InputError("The chat template leaves the answer out. Check --chat-template.")
        added = [str(token) for token in tokenizer.added_tokens_decoder.values()]
        endings = [token for token in added if token.strip() and ending.lstrip().startswith(token)]
        self.stop_token: str = max(endings, key=len, default=tokenizer.eos_token)
        """The token that ends an answer: the template's own, or else the tokenizer's end token."""

    def encode(self, messages: list[Message], place: str) -> tuple[list[int], list[bool]]:
        """Return the tokens up to the last stop token, and whether each is part of an answer."""
        return self._tokenize(self._pieces(messages, place, prompting=False)[:-1])

    def prompt(self, messages: list[Message], place: str) -> list[int]:
        """Return the tokens that `encode` would put before an answer to `messages`."""
        return self._tokenize(self._pieces(messages, place, prompting=True))[0]

    def _pieces(
        self, messages: list[Message], place: str, *, prompting: bool
    ) -> list[tuple[str, bool]]:
        """Split the rendered text into (text, is_answer) pairs. The first and last are context."""
        text = self._render(messages, place, prompting=prompting)
        pieces, done = [], 0
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            marked = [*messages[:turn], message | {"content": _MARKER}, *messages[turn + 1 :]]
            before, found, after = self._render(marked, place, prompting=prompting).partition(
                _MARKER
            )
            if not found or not text.endswith(after):
                raise _answer_not_found(place)
            # The model must also learn any text between the generation prompt and the answer.
            prompt = self._render(messages[:turn], place, prompting=True) if turn else before
            if not (text.startswith(prompt) and done <= len(prompt) <= len(before)):
                prompt = before
            start, stop = len(prompt), len(text) - len(after)
            if not text.startswith(prompt) or not done <= start <= stop:
                raise _answer_not_found(place)
            if after.lstrip().startswith(self.stop_token):
                stop += after.index(self.stop_token) + len(self.stop_token)
                answer = text[start:stop]
            else:
                answer = text[start:stop] + self.stop_token
            pieces += [(text[done:start], False), (answer, True)]
            done = stop
        return [*pieces, (text[done:], False)]

    def _tokenize(self, pieces: list[tuple[str, bool]]) -> tuple[list[int], list[bool]]:
        """Tokenise each piece after the one before it, or alone if a token would span both.

        A prompt's last token must not merge with the answer's first, because at inference the
        prompt is tokenised alone.
        """
        if not pieces:
            return [], []
        texts = [text for text, _ in pieces]
        joined = [first + second for first, second in pairwise(texts)]
        # The template writes any start token itself.
        tokenized = self._tokenizer(texts + joined, add_special_tokens=False, verbose=False)
        alone, together = tokenized["input_ids"][: len(texts)], tokenized["input_ids"][len(texts) :]
        ids, in_answer = list(alone[0]), [False] * len(alone[0])
        for previous, own, both, (_, is_answer) in zip(
            alone, alone[1:], together, pieces[1:], strict=False
        ):
            new = both[len(previous) :] if both[: len(previous)] == previous else own
            ids += new
            in_answer += [is_answer] * len(new)
        return ids, in_answer

    def _render(self, messages: list[Message], place: str, *, prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=prompting,
                # Some templates write today's date, which would make tomorrow's data different.
                strftime_now=_FIXED_DATE.strftime,
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(
                f"{place}: the chat template failed: {first_line(error)}. Correct the messages, "
                "or give another --chat-template."
            ) from None
        return text


def _answer_not_found(place: str) -> InputError:
    return InputError(
        f"{place}: can't tell where the chat template puts an answer. Give a --chat-template "
        "that writes each message once and in order."
    )
