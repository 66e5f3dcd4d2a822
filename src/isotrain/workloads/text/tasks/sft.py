"""Supervised fine-tuning: the loss is on the answers and their stop tokens only."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Tally
from isotrain.data.table import Rows, Table, by_row
from isotrain.errors import InputError
from isotrain.models.configs import is_language_model
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.chat.builtin import builtin_template
from isotrain.workloads.text.chat.conversations import Chat, read_chat
from isotrain.workloads.text.chat.coverage import left_out_of_prompt
from isotrain.workloads.text.chat.examples import make_examples
from isotrain.workloads.text.chat.messages import REASONING_FIELDS, says_something
from isotrain.workloads.text.chat.template import FIXED_DATE, ChatTemplate
from isotrain.workloads.text.tasks import chat_columns
from isotrain.workloads.text.tasks.base import Encoder, TaskSettings
from isotrain.workloads.text.tasks.batches import IGNORED
from isotrain.workloads.text.tasks.generative import GenerativeTask
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.preferences import read_verdict
from isotrain.workloads.text.tasks.token_columns import IDS, language_columns, unless_tokenised
from isotrain.workloads.text.tasks.token_rows import as_example, count_targets, read_token_rows
from isotrain.workloads.text.tokenizing import Ids


class SupervisedFineTuning(GenerativeTask):
    name = "sft"
    default_max_length = 1024
    defaults = Defaults(global_batch_size=16, epochs=2, min_steps=50)
    default_new_tokens = 256
    takes_tokens = True
    has_answers = True

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        super().__init__(settings, config, tokenizer)
        self._had_template = bool(tokenizer.chat_template)
        if not self._had_template:
            tokenizer.chat_template = builtin_template("plain", tokenizer)
        self._template = ChatTemplate(tokenizer)

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        if guesser.named:
            return bool(guesser.named.keys() & {"prompt", "completion"})
        return cls.supports(config) and chat_columns.has_answers(guesser)

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        if guesser is None or not cls.supports(config) or not is_language_model(config):
            return False
        return cls.matches_data(guesser, config)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        chats = partial(chat_columns.choose, guesser, labelled=labelled)
        return unless_tokenised(guesser, chats, labelled=labelled) or language_columns(guesser)

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        notices = super().scan_data(table, recipe)
        if not self._had_template:
            use = "is used" if "prompt" in table.columns else "is used in prediction"
            notices.append(
                f'The model has no chat template, so a plain "User:" and "Assistant:" one {use}.'
            )
        if self._template.writes_date:
            notices.append(
                f"The chat template writes the date. It is given {FIXED_DATE:%Y-%m-%d}, so that "
                "the run doesn't depend on the day."
            )
        return notices

    @property
    def dtypes(self) -> dict[str, str]:
        return {"input_ids": "<i4", "labels": "<i4"}

    @property
    def stop_ids(self) -> list[int]:
        stops = self.tokenizer.convert_tokens_to_ids(self._template.stop_tokens)
        return list(dict.fromkeys([*stops, *super().stop_ids]))

    def encoding_key(self, *, training: bool) -> list[Any]:
        return [*super().encoding_key(training=training), self._whole_chats]

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        if IDS in table.columns:
            return self._encode_tokens
        return partial(self._encode, padded=_is_padded(table))

    @property
    def _whole_chats(self) -> bool:
        return chat_columns.has_chat_name(self.settings.columns.get("prompt", ""))

    def _encode(self, rows: Rows, *, padded: bool) -> Encoded:
        encoded = Encoded()
        for row, place in zip(by_row(rows.columns), rows.places, strict=True):
            chat = read_chat(row, place, whole_chats=self._whole_chats, padded=padded)
            if "verdict" in row and not read_verdict(row["verdict"], place):
                encoded.tally.add("skipped for being labelled as a bad answer", place)
            elif not any(says_something(chat.messages[turn]) for turn in chat.answers):
                encoded.tally.add("skipped for having no answer to learn", place)
            else:
                self._add_chat(chat, encoded)
        return encoded

    def _encode_tokens(self, rows: Rows) -> Encoded:
        encoded, limit = Encoded(), self.settings.max_length
        for row, place in read_token_rows(self, rows, encoded.tally):
            kept = {role: row.get(role, row[IDS])[:limit] for role in self.dtypes}
            if not count_targets(row):
                encoded.tally.add("skipped for having no answer to learn", place)
            elif not count_targets(kept) and self.settings.overlong == "truncate":
                what = f"skipped for having no answer within --max-length {limit}"
                encoded.tally.add(what, place)
            elif len(row[IDS]) <= limit or self.keep_long_row(len(row[IDS]), place, encoded.tally):
                encoded.add(as_example(kept), count_targets(kept))
                encoded.rows_used += 1
                if "labels" not in row:
                    encoded.tally.add("without labels, so that prompts are learnt too", place)
        return encoded

    def _add_chat(self, chat: Chat, encoded: Encoded) -> None:
        limit, tally = self.settings.max_length, encoded.tally
        examples, left_out = make_examples(self._template, chat, limit)
        longest = max(len(example.ids) for example in examples)
        examples = [example for example in examples if any(example.learnt[1:limit])]
        if not examples and self.settings.overlong == "truncate":
            tally.add(f"skipped for having no answer within --max-length {limit}", chat.place)
        elif longest <= limit or self.keep_long_row(longest, chat.place, tally):
            for example in examples:
                marked = zip(example.ids[:limit], example.learnt, strict=False)
                labels = [token if learnt else IGNORED for token, learnt in marked]
                targets = sum(example.learnt[1:limit])
                encoded.add({"input_ids": example.ids[:limit].tolist(), "labels": labels}, targets)
            encoded.rows_used += 1
            count_phrases(tally, [*chat.left_out, *left_out], chat.place)

    def chats(self, rows: Rows, *, padded: bool = False) -> Iterator[Chat]:
        """Each row's chat for generation, with its last answer if the row has one."""
        read = partial(read_chat, whole_chats=self._whole_chats, padded=padded)
        return map(read, by_row(rows.columns), rows.places)

    def references(self, table: Table, rows: Rows) -> list[str | None]:
        return [*map(self._last_answer, self.chats(rows, padded=_is_padded(table)))]

    def _last_answer(self, chat: Chat) -> str | None:
        """As the model would write it, which for tool calls and reasoning is the template's way."""
        *earlier, answer = chat.messages or [{}]
        if not (earlier and len(earlier) in chat.answers and says_something(answer)):
            return None
        if answer.keys() & {"tool_calls", *REASONING_FIELDS}:
            template = self._template
            prompt, whole = template.render(chat.up_to(-1), prompt=True), template.render(chat)
            if whole.startswith(prompt):
                written = template.up_to_stop(whole.removeprefix(prompt), answer)
                return written.removesuffix(template.stop_token)
        return str(answer["content"]) or None

    def prompts(self, rows: Rows, tally: Tally | None = None) -> Iterator[Ids]:
        for whole, place in zip(self.chats(rows), rows.places, strict=True):
            # Leave out a final answer, so that the model predicts it.
            answered = whole.messages and whole.messages[-1]["role"] == "assistant"
            chat = whole.up_to(-1) if answered else whole
            if not chat.messages:
                raise InputError(f"{place}: there is no message to answer. Add one.")
            ids = self._template.prompt_ids(chat)
            if tally is not None:
                count_phrases(
                    tally, [*chat.left_out, *left_out_of_prompt(self._template, chat)], place
                )
            yield ids


def _is_padded(table: Table) -> bool:
    """Whether its nested values have nulls for the keys that only other rows have."""
    return any(kind.num_fields for kind in table.arrow_types.values())


def count_phrases(tally: Tally, phrases: Iterable[str], place: str) -> None:
    for phrase in dict.fromkeys(phrases):
        tally.add(phrase, place)
