"""Each answer is learnt after the prompt that the template gives in use."""

from datetime import datetime

import pytest

from isotrain import InputError
from isotrain.workloads.text.chat.template import ChatTemplate
from tests.workloads.text.chat import templates
from tests.workloads.text.chat.turns import assistant, rows, system, user

TAGGED = assistant("<think>add them</think>4")
FIELD = assistant("4", reasoning_content="add them")
DROPPED = "1 row with reasoning that the chat template drops (the list, row 1)"


def test_a_template_that_writes_the_date_gets_the_same_one_every_day(prepare):
    done = prepare(rows(user("a"), assistant("b")), templates.DATED)
    assert done.shown == ["01 Jan 2025<user>a<turn><assistant>⟦b<turn>⟧"]
    assert "It is given 2025-01-01" in done.said
    # The caller's own use of transformers still gets the real date.
    stock = done.task.tokenizer.apply_chat_template([user("a")], tokenize=False)
    assert int(stock[7:11]) >= datetime.now().year - 1 > 2023
    assert not stock.startswith("01 Jan 2025")


@pytest.mark.parametrize(
    "answer",
    [
        FIELD,
        TAGGED,
        assistant("4", thinking="add them"),
        assistant("4", reasoning="add them"),
        assistant([{"type": "thinking", "thinking": "add them"}, {"type": "text", "text": "4"}]),
    ],
)
def test_reasoning_is_learnt(prepare, answer):
    done = prepare(rows(user("2+2?"), answer))
    assert done.shown == ["<user>2+2?<turn><assistant>⟦<think>add them</think>4<turn>⟧"]
    assert not done.warnings


@pytest.mark.parametrize("answer", [FIELD, TAGGED])
def test_reasoning_that_the_template_cuts_is_named_and_counted(prepare, answer):
    done = prepare(rows(user("add them"), answer), templates.CUTS_ALL_REASONING)
    assert done.shown == ["<user>add them<turn><assistant>⟦4<turn>⟧"]
    assert DROPPED in done.said


@pytest.mark.parametrize("answer", [FIELD, TAGGED])
def test_a_template_that_cuts_earlier_reasoning_gets_an_example_for_each_answer(prepare, answer):
    done = prepare(rows(user("a"), answer, user("b"), answer), templates.CUTS_EARLIER_REASONING)
    learnt = "<assistant>⟦<think>add them</think>4<turn>⟧"
    assert done.shown == [
        f"<user>a<turn>{learnt}",
        f"<user>a<turn><assistant>4<turn><user>b<turn>{learnt}",
    ]
    assert "drops" not in done.said
    assert "1 row made into several examples" in done.said


@pytest.mark.parametrize(
    ("answer", "learnt"),
    [
        (TAGGED, "add them</think>4"),
        (FIELD, "add them\n</think>\n\n4"),
        (assistant("4"), "\n</think>\n\n4"),
    ],
)
def test_a_reasoning_block_that_the_prompt_opens_is_filled_and_closed(prepare, answer, learnt):
    done = prepare(rows(user("a"), answer), templates.PROMPT_OPENS_REASONING)
    assert done.shown == [f"<user>a<turn><assistant><think>⟦{learnt}<turn>⟧"]
    assert ("opens a reasoning block" in done.said) == ("add them" in learnt)


def test_reasoning_is_learnt_only_if_the_row_switches_it_on(prepare):
    off = prepare(rows(user("a"), FIELD), templates.REASONING_IS_OFF)
    assert off.shown == ["<user>a<turn><assistant><think></think>⟦4<turn>⟧"]
    assert DROPPED in off.said
    data = rows(user("a"), FIELD, chat_template_kwargs={"enable_thinking": True})
    on = prepare(data, templates.REASONING_IS_OFF)
    assert on.shown == ["<user>a<turn><assistant><think>⟦add them</think>4<turn>⟧"]
    assert not on.warnings


def test_tagged_reasoning_is_named_if_the_template_expects_it_in_a_field(prepare):
    assert (
        "only from the field" in prepare(rows(user("a"), TAGGED), templates.REASONING_IS_OFF).said
    )
    assert not prepare(rows(user("a"), TAGGED), templates.TEXT_ONLY).warnings


def test_a_system_message_that_moves_with_the_last_turn_is_in_every_prompt(prepare):
    chat = rows(system("s"), user("a"), assistant("b"), user("c"), assistant("d"))
    done = prepare(chat, templates.SYSTEM_BEFORE_LAST_TURN)
    assert done.shown == [
        "<user>s|a<turn><assistant>⟦b<turn>⟧",
        "<user>a<turn><assistant>b<turn><user>s|c<turn><assistant>⟦d<turn>⟧",
    ]
    assert "drops" not in done.said


def test_a_dropped_system_message_is_named_even_if_its_text_is_elsewhere(prepare):
    done = prepare(rows(system("a"), user("a"), assistant("b")), templates.NO_SYSTEM)
    assert "1 row with a system message that the chat template drops" in done.said


def test_a_message_that_is_cut_short_is_named(prepare):
    done = prepare(rows(user("a" * 99), assistant("b")), templates.template("{{ m.content[:50] }}"))
    assert "a user's message that the chat template partly drops" in done.said


def test_a_dropped_question_is_refused(prepare):
    with pytest.raises(InputError, match="row 1: the chat template leaves out a user's message"):
        prepare(rows(user("a"), assistant("b")), templates.template(where="if m.role != 'user'"))


@pytest.mark.parametrize(
    ("template", "role"), [(templates.EVERYTHING, "developer"), (templates.NO_DEVELOPER, "system")]
)
def test_a_developer_message_is_a_system_message_to_other_templates(prepare, template, role):
    done = prepare(rows({"role": "developer", "content": "d"}, user("a"), assistant("b")), template)
    assert done.shown == [f"<{role}>d<turn><user>a<turn><assistant>⟦b<turn>⟧"]


def test_a_chat_may_begin_with_the_assistant(prepare):
    done = prepare(rows(assistant("Hello"), user("a"), assistant("b")))
    assert done.shown == ["<assistant>⟦Hello<turn>⟧<user>a<turn><assistant>⟦b<turn>⟧"]


@pytest.mark.parametrize("template", [templates.EVERYTHING, templates.NO_STOP_TOKEN])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_very_long_chat_is_rendered_only_as_far_as_it_can_be_learnt(
    prepare, monkeypatch, template, role
):
    calls, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: calls.append(1) or render(*a, **k))
    turns = [{"role": role, "content": "a b c d"}, assistant("e")]
    long = prepare(rows(*turns * 500), template, max_length=64)
    assert len(calls) < 60
    assert "1 row cut to 64 tokens" in long.said
    assert long.shown == prepare(rows(*turns * 5), template, max_length=64).shown


def test_a_setting_that_the_template_lacks_is_named(prepare):
    data = rows(user("a"), FIELD, chat_template_kwargs={"enable_thinkin": True})
    assert "the setting 'enable_thinkin'" in prepare(data, templates.REASONING_IS_OFF).said
