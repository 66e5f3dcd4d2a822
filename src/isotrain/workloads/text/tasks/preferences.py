"""Recognise preference data, which has bad answers beside good ones."""

import re
import shlex
from typing import Any

from isotrain.config.reading import Reading
from isotrain.data.columns import name_key
from isotrain.data.selection import ignoring
from isotrain.data.table import Table
from isotrain.data.values import excerpt, is_blank
from isotrain.data.views import BATCH_ROWS
from isotrain.errors import InputError
from isotrain.workloads.text.chat.conversations import is_whole_chat
from isotrain.workloads.text.chat.messages import read_switch
from isotrain.workloads.text.tasks.guessing import ColumnGuesser

_ANSWER = "(?:response|answer|output|completion|messages?|conversations?|text|summary)"
_CHOSEN, _REJECTED = "chosen|accepted|preferred", "rejected|(?:non-?|dis|un)preferred"
_BETTER, _WORSE = "good|better|winner|winning", "bad|worse|loser|losing"
_VERDICT_NAMES = ("label", "kto_tag", "desirable", "is_good")
_VERDICTS = {
    **dict.fromkeys(("good", "desirable", "chosen", "accepted", "correct", "thumbsup", "+1"), True),
    **dict.fromkeys(("bad", "undesirable", "rejected", "incorrect", "thumbsdown", "-1"), False),
}
_PROMPT = re.compile("^(prompt|instruction|question|query|problem|input|messages|conversations?)$")
_ROLES = ("text", "label", "completion", "positive", "target")


def offers_pairs(guesser: ColumnGuesser, task: str | None = None) -> bool:
    """Whether a table has worse answers, and the user hasn't said to take something else."""
    good, bad = find_pair(guesser)
    if bad is None:
        return False
    if guesser.named.keys() & {"chosen", "rejected"}:
        return True
    asked = guesser.remembered | guesser.named
    if any(asked.get(role) in guesser.table.columns for role in _ROLES):
        return False
    others = [name for name in guesser.table.columns if name not in (good, bad)]
    whole = [name for name in others if holds_whole_chats(guesser, name)]
    if asked.get("prompt", "") in (good, bad, *whole):
        return False
    # Without a column of chosen answers, the better answer has one of sft's usual names.
    return not (task == "sft" and (whole or good is None))


def refuse_pairs(guesser: ColumnGuesser, task: str | None) -> None:
    """Refuse pairs for a task that would ignore the worse answers without being told to."""
    if task not in (None, "dpo") and offers_pairs(guesser, task):
        raise InputError(
            f"{guesser.table.name} is preference data: the column {find_pair(guesser)[1]!r} holds "
            f"answers to avoid, and {task} doesn't learn from those. To learn from both answers, "
            f"give --task dpo. {better_answers_advice(guesser)}"
        )


def better_answers_advice(guesser: ColumnGuesser) -> str:
    good, bad = find_pair(guesser)
    others = [name for name in guesser.table.columns if name not in (good, bad)]
    if good is None:
        advice = "--task sft"
    elif holds_whole_chats(guesser, good):
        advice = f"--task sft --prompt-column {shlex.quote(good)}"
    elif any(
        _PROMPT.search(name_key(name)) or guesser.kinds[name] == "messages" for name in others
    ):
        advice = f"--task sft --completion-column {shlex.quote(good)}"
    else:
        advice = f"--task causal-lm --text-column {shlex.quote(good)}"
    return f"To train a language model on the better answers alone, give {advice}."


def verdict_column(guesser: ColumnGuesser) -> str | None:
    """Find a column that marks each row's answer as good or bad, as data for KTO has."""
    name = guesser.by_name("label", _VERDICT_NAMES)
    values = {str(value) for value in guesser.first_values(name)} if name else set()
    three_classes = {"-1", "0"} <= values
    return name if values and None not in map(_verdict, values) and not three_classes else None


def _verdict(value: Any) -> bool | None:
    return _VERDICTS.get(name_key(str(value)), read_switch(value))


def read_verdict(value: Any, place: str) -> bool:
    """A row without a label is an ordinary row, and is learnt."""
    if (verdict := is_blank(value) or _verdict(value)) is None:
        raise InputError(
            f"{place}: the label is {excerpt(value)}, where other rows mark their answer as good "
            "or bad. Correct it."
        )
    return verdict


def refuse_bad_answers(table: Table, column: str, reading: Reading) -> None:
    for rows in table.batches_of([column], BATCH_ROWS):
        for value, place in zip(rows.columns[column], rows.places, strict=True):
            if not read_verdict(value, place):
                raise InputError(
                    f"{place}: {column!r} marks this answer as bad, so this is preference data. "
                    "To learn from bad answers, dpo needs each beside a good one, in the columns "
                    "'chosen' and 'rejected'. To train on the good ones alone, give --task sft. "
                    f"If {column!r} means something else, give {ignoring(reading, [column])}."
                )


def find_pair(guesser: ColumnGuesser) -> tuple[str | None, str | None]:
    """Return the columns of the better and the worse answers, if the table has them."""

    def find(words: str, answer: str) -> str | None:
        pattern = rf"(?:{words})-?{answer}|{_ANSWER}-?(?:{words})"
        named = (name for name in guesser.table.columns if re.fullmatch(pattern, name_key(name)))
        return next((name for name in named if _holds_answers(guesser, name)), None)

    good, bad = (guesser.by_name(role, ()) for role in ("chosen", "rejected"))
    if good or bad:  # The user named them, or training read them.
        return (
            good or find(f"{_CHOSEN}|{_BETTER}", f"{_ANSWER}?"),
            bad or find(f"{_REJECTED}|{_WORSE}", f"{_ANSWER}?"),
        )
    if (good := find(_CHOSEN, f"{_ANSWER}?")) and (bad := find(_REJECTED, f"{_ANSWER}?")):
        return good, bad
    # "good" and "bad" alone may be anything, so they need a word such as "response" too.
    if (good := find(_BETTER, _ANSWER)) and (bad := find(_WORSE, _ANSWER)):
        return good, bad
    return None, find(_REJECTED, _ANSWER)


def _holds_answers(guesser: ColumnGuesser, column: str) -> bool:
    """False for a column of flags, such as whether an application was rejected."""
    values = guesser.first_values(column)
    return not all(read_switch(v) is not None or str(v).lower() in ("yes", "no") for v in values)


def holds_whole_chats(guesser: ColumnGuesser, column: str) -> bool:
    return bool(values := guesser.samples[column]) and all(map(is_whole_chat, values))
