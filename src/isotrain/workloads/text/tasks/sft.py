"""Supervised fine-tuning: the loss is on the answers and their stop tokens only."""

from typing import Any

from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded
from isotrain.data.columns import find_column
from isotrain.data.table import Rows, Table
from isotrain.errors import InputError
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.tasks.base import IGNORED, Encoder, TaskSettings, is_language_model
from isotrain.workloads.text.tasks.chat import PLAIN_TEMPLATE, ChatFormat
from isotrain.workloads.text.tasks.conversations import conversation
from isotrain.workloads.text.tasks.generative import GenerativeTask
from isotrain.workloads.text.tasks.guessing import ColumnGuesser

_CHAT_NAMES = ("messages", "conversations", "conversation")
_PROMPT_NAMES = (*_CHAT_NAMES, "prompt", "instruction", "question", "query", "problem", "input")
_COMPLETION_NAMES = ("completion", "output", "response", "answer", "solution")
_OPTIONAL_NAMES = {
    "system": ("system", "system_prompt"),
    "input": ("input", "context"),
    "history": ("history",),
}


class SupervisedFineTuning(GenerativeTask):
    name = "sft"
    default_max_length = 1024
    defaults = Defaults(global_batch_size=16, epochs=2, min_steps=50)
    default_new_tokens = 256

    def __init__(self, settings: TaskSettings, config: Any, tokenizer: Any) -> None:
        super().__init__(settings, config, tokenizer)
        self._had_template = bool(tokenizer.chat_template)
        if not self._had_template:
            start = "".join(tokenizer.convert_ids_to_tokens(self.enclosing_tokens[0]))
            tokenizer.chat_template = start + PLAIN_TEMPLATE
        self._chat = ChatFormat(tokenizer)

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        if guesser.named:
            return bool(guesser.named.keys() & {"prompt", "completion"})
        prompt = guesser.find("prompt", _PROMPT_NAMES, "messages")
        if prompt is None or not cls.supports(config):
            return False
        return _holds_chats(guesser, prompt) or bool(
            guesser.by_name("completion", _COMPLETION_NAMES)
        )

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        if guesser is None or not cls.supports(config) or not is_language_model(config):
            return False
        return cls.matches_data(guesser, config)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        completion = guesser.by_name("completion", _COMPLETION_NAMES)
        taken = [completion] if completion else []
        prompt = (
            (None if labelled else guesser.named.get("text"))
            or guesser.find("prompt", _PROMPT_NAMES, "messages", taken)
            or guesser.require("prompt", (), "text", taken)
        )
        columns = {"prompt": prompt}
        chats = _holds_chats(guesser, prompt)
        if labelled and (completion or not chats):
            columns["completion"] = guesser.require(
                "completion", _COMPLETION_NAMES, "text", [prompt]
            )
        for role, names in _OPTIONAL_NAMES.items():
            found = next(filter(None, (find_column(guesser.table, name) for name in names)), None)
            if found and found not in (prompt, completion) and (role == "system" or not chats):
                columns[role] = found
        return columns

    def scan_data(self, table: Table, recipe: Recipe) -> list[str]:
        if self._had_template:
            return []
        return ['The model has no chat template, so a plain "User:" and "Assistant:" one is used.']

    @property
    def dtypes(self) -> dict[str, str]:
        return {"input_ids": "<i4", "labels": "<i4"}

    @property
    def stop_ids(self) -> list[int]:
        stop = self.tokenizer.convert_tokens_to_ids(self._chat.stop_token)
        return list(dict.fromkeys([stop, *super().stop_ids]))

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        return self._encode

    def _encode(self, rows: Rows) -> Encoded:
        encoded, limit = Encoded(), self.settings.max_length
        for position, place in enumerate(rows.places):
            messages = conversation(rows, position)
            if not any(m["role"] == "assistant" and m["content"].strip() for m in messages):
                encoded.tally.add("skipped for having no answer", place)
                continue
            ids, in_answer = self._chat.encode(messages, place)
            targets = sum(in_answer[1:limit])
            if not targets and self.settings.overlong == "truncate":
                what = f"skipped for having no answer within --max-length {limit}"
                encoded.tally.add(what, place)
            elif len(ids) <= limit or self.keep_long_row(len(ids), place, encoded.tally):
                labels = [
                    t if counts else IGNORED for t, counts in zip(ids, in_answer, strict=True)
                ]
                encoded.add({"input_ids": ids[:limit], "labels": labels[:limit]}, targets)
                encoded.rows_used += 1
        return encoded

    def prompts(self, rows: Rows) -> list[list[int]]:
        prompts = []
        for position, place in enumerate(rows.places):
            messages = conversation(rows, position)
            # Leave out a final answer, so that the model predicts it.
            if messages and messages[-1]["role"] == "assistant":
                messages.pop()
            if not messages:
                raise InputError(f"{place}: there is no message to answer. Add one.")
            prompts.append(self._chat.prompt(messages, place))
        return prompts


def _holds_chats(guesser: ColumnGuesser, column: str) -> bool:
    return guesser.kinds[column] == "messages" or column.strip().lower() in _CHAT_NAMES
