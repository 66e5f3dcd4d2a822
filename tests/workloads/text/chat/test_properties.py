"""Random chats, in random forms, against what transformers itself makes of them."""

import json
import random
import re
from itertools import count, groupby

import pytest

from isotrain.data.sources import open_table
from isotrain.data.table import Rows
from tests.workloads.text.chat import templates
from tests.workloads.text.chat.turns import assistant, rows, user

TEMPLATES = [
    *("EVERYTHING", "NO_SYSTEM", "NO_DEFINITIONS", "ESCAPES_RESULTS", "NO_STOP_TOKEN"),
    *("CALLS_HAVE_OWN_STOP", "CUTS_ALL_REASONING", "CUTS_EARLIER_REASONING"),
    *("PROMPT_OPENS_REASONING", "REASONING_IS_OFF", "SYSTEM_BEFORE_LAST_TURN"),
]
NAMED_BY = {
    "reasoning": "reasoning that the chat template drops",
    "system": "a system message that the chat template drops",
    "definition": "tools that the chat template drops",
    "note": "the field 'note'",
    "trailing": "turns after the last answer",
}


class RandomChat:
    """Each piece of text holds a word of its own, such as "user3_", which says what it is."""

    def __init__(self, generator):
        self.random, self._numbers = generator, count()
        self.messages, self.answers, self.tools = [], [], None
        if self.chance(0.4):
            self.messages.append({"role": "system", "content": self.text("system")})
        if self.chance(0.5):
            function = {"name": "find", "description": self.text("definition"), "parameters": {}}
            self.tools = [{"type": "function", "function": function}]
        for last in [False] * generator.randrange(4) + [True]:
            note = {"note": self.text("note")} if self.chance(0.2) else {}
            self.messages.append(user(self.text("user"), **note))
            while self.tools and self.chance(0.4):
                calls = [self.call() for _ in range(generator.choice([1, 1, 2]))]
                self.answer("", self.chance(0.8), tool_calls=calls)
                self.messages += [{"role": "tool", "content": self.text("result")} for _ in calls]
            self.answer(self.text("answer"), last or self.chance(0.7))
        if self.chance(0.2):
            self.messages.append(user(self.text("trailing")))

    def chance(self, probability):
        return self.random.random() < probability

    def text(self, kind):
        before, after = self.random.choices(["", "", " ", "\n", "é ", '"', "<b>", "{{ 1 }}"], k=2)
        return f"{before}{kind}{next(self._numbers)}_{after}"

    def call(self):
        function = {"name": "find", "arguments": {"what": self.text("argument")}}
        return {"type": "function", "function": function}

    def answer(self, content, learnt, **fields):
        if self.chance(0.3):
            fields["reasoning_content"] = self.text("reasoning")
        elif self.chance(0.3):
            content = f"<think>{self.text('reasoning')}</think>{content}"
        self.answers += [len(self.messages)] * learnt
        self.messages.append(assistant(content, **fields))

    def as_saved(self):
        sharegpt = self.chance(0.5)
        turns = [self._turn(n, dict(m), sharegpt) for n, m in enumerate(self.messages)]
        tools = self.tools and [t["function"] if sharegpt else t for t in self.tools]
        return [json.dumps(c) if c and self.chance(0.3) else c for c in (turns, tools)]

    def _turn(self, number, turn, sharegpt):
        if turn["role"] == "assistant" and (number not in self.answers or self.chance(0.3)):
            turn["weight"] = int(number in self.answers)
        if sharegpt:
            role, value = turn.pop("role"), turn.pop("content")
            role = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(role, role)
            if calls := turn.pop("tool_calls", None):
                role, value = "function_call", value + json.dumps([c["function"] for c in calls])
            return turn | {"from": role, "value": value}
        if "tool_calls" in turn:
            functions = [call["function"] for call in turn["tool_calls"]]
            turn["tool_calls"] = [
                {"type": "function", "function": f | {"arguments": json.dumps(f["arguments"])}}
                for f in functions
            ]
        if turn["content"] and self.chance(0.3):
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        return turn | {"content": turn["content"] or None}


def words(value):
    return set(re.findall(r"[a-z]+\d+_", str(value).replace("\\n", " ")))


def learnt_spans(example):
    """Yield the tokens before each run of learnt tokens, and the run."""
    ids, start = example["input_ids"], 0
    for learnt, run in groupby(example["labels"], key=lambda label: label != -100):
        run = list(run)
        if learnt:
            assert run == ids[start : start + len(run)]
            yield ids[:start], run
        start += len(run)


@pytest.mark.parametrize("name", TEMPLATES)
def test_answers_follow_their_prompts_and_every_piece_is_used_or_named(prepare, name):
    template = getattr(templates, name)
    task = prepare(rows(user("a"), assistant("b")), template, max_length=2048).task
    tokenizer, generator = task.tokenizer, random.Random(name)
    table = open_table(rows())
    for _ in range(60):
        chat = RandomChat(generator)
        turns, tools = chat.as_saved()
        encode = task.encoder(table, training=True, decimal=None)
        encoded = encode(Rows({"prompt": [turns], "tools": [tools]}, ["here"]))
        said = " ".join(encoded.tally.sentences())
        spans = [span for example in encoded.examples for span in learnt_spans(example)]
        assert sum(encoded.target_counts) == sum(len(run) for _, run in spans)

        lost = words([chat.messages, chat.tools]) - words(
            [tokenizer.decode(example["input_ids"]) for example in encoded.examples]
        )
        for turn, (before, run) in zip(chat.answers, spans, strict=True):
            assert before == tokenizer.apply_chat_template(
                chat.messages[:turn], chat.tools, add_generation_prompt=True, return_dict=False
            )
            assert [token in task.stop_ids for token in run] == [False] * len(run[1:]) + [True]
            assert words(tokenizer.decode(run)) <= words(chat.messages[turn])
            lost |= words(chat.messages[turn]) - words(tokenizer.decode(run))

        kinds = {word.rstrip("0123456789_") for word in lost}
        assert kinds <= NAMED_BY.keys(), chat.messages
        for kind, notice in NAMED_BY.items():
            if kind in kinds:
                assert notice in said, (lost, chat.messages)
            elif "but that is learnt" not in said and name != "SYSTEM_BEFORE_LAST_TURN":
                assert notice not in said, chat.messages
