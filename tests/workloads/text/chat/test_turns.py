"""Which turns are learnt, and what happens to each field of a turn."""

import json

import pytest

from isotrain import InputError
from tests.workloads.text.chat import templates
from tests.workloads.text.chat.turns import advice, assistant, rows, system, user

ONLY_THE_SECOND = ["<user>2+2?<turn><assistant>5<turn><user>No.<turn><assistant>⟦4<turn>⟧"]


@pytest.mark.parametrize(
    "flag",
    [
        *({"weight": zero} for zero in (0, 0.0, "0", False)),
        *({name: False} for name in ("train", "training", "loss", "trainable")),
        {"masked": True},
        {"loss_mask": 0},
    ],
    ids=str,
)
def test_a_turn_marked_as_not_to_learn_is_only_context(prepare, flag):
    done = prepare(
        rows(user("2+2?"), assistant("5", **flag), user("No."), assistant("4", weight=1))
    )
    assert done.shown == ONLY_THE_SECOND
    assert not done.warnings


@pytest.mark.parametrize(
    "fields",
    [
        {"weight": 0.5},
        {"weight": -1},
        {"mask": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"weight": 1, "train": False},
        {"content": [{"type": "text", "text": "4", "weight": 0}]},
    ],
    ids=str,
)
def test_a_weight_that_cannot_be_honoured_is_refused(prepare, fields):
    with pytest.raises(InputError, match=r"row 1, message 2: .*\"weight\""):
        prepare(rows(user("2+2?"), assistant("4") | fields))


def test_rows_with_nothing_to_learn_and_turns_after_the_last_answer_are_counted(prepare):
    data = rows(user("a"), assistant("b", weight=0)) + rows(user("c"), assistant("d"), user("e"))
    done = prepare(data)
    assert done.shown == ["<user>c<turn><assistant>⟦d<turn>⟧"]
    assert "1 row skipped for having no answer to learn (the list, row 1)" in done.said
    assert "1 row with turns after the last answer to learn" in done.said


def test_a_request_to_learn_a_users_turn_is_named(prepare):
    done = prepare(rows(user("a", train=True), assistant("b")))
    assert "marked to be learnt, but is not the assistant's" in done.said


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "input_text", "text": "a"}, {"type": "output_text", "text": "b"}],
        [{"type": "text", "value": "ab"}],
        [{"type": "text", "content": "ab"}],
        [{"type": "text", "text": {"text": "ab"}}],
        [{"type": "text", "text": "ab", "image": None, "annotations": []}],
        [{"text": "a"}, "b"],
        {"type": "text", "text": "ab"},
    ],
    ids=str,
)
def test_content_in_parts_is_text(prepare, content):
    done = prepare(rows(user(content), assistant(content)))
    assert done.shown == ["<user>ab<turn><assistant>⟦ab<turn>⟧"]
    assert not done.warnings


@pytest.mark.parametrize(
    "turn",
    [
        user([{"type": "image_url", "image_url": {"url": "a.png"}}]),
        user([{"type": "text", "words": "a"}]),
        user("What is this?", images=["a.png"]),
    ],
)
def test_what_is_not_text_is_refused(prepare, turn):
    with pytest.raises(InputError, match="message 1: only text is supported"):
        prepare(rows(turn, assistant("b")))


def test_a_column_of_pictures_is_refused_until_it_is_ignored(prepare):
    data = rows(user("<image>What is this?"), assistant("b"), images=["a.png"])
    with pytest.raises(InputError, match=r"'images' .* only text") as error:
        prepare(data)
    assert len(prepare(data, **advice(error)).examples) == 1


def test_a_refusal_is_the_answer(prepare):
    done = prepare(rows(user("a"), assistant(None, refusal="No.")))
    assert done.shown == ["<user>a<turn><assistant>⟦No.<turn>⟧"]


def test_other_fields_reach_the_template_or_are_named(prepare):
    data = rows(user("a", name="Ann", sent=17), assistant("b"))
    used, unused = prepare(data, templates.NAMES), prepare(data)
    assert used.shown == ["<user>Ann: a<turn><assistant>⟦b<turn>⟧"]
    assert "the field 'name'" not in used.said
    assert "1 row with the field 'sent', which the chat template doesn't use" in used.said
    assert "the field 'name'" in unused.said


@pytest.mark.parametrize("column", ["messages", "dialogue"])
def test_a_whole_chat_takes_no_second_answer_from_another_column(prepare, column):
    done = prepare([{column: [user("2+2?"), assistant("It is 4.")], "answer": "4"}])
    assert done.shown == ["<user>2+2?<turn><assistant>⟦It is 4.<turn>⟧"]
    assert "'answer' is not used" in done.said


def test_the_completion_answers_only_the_chats_that_lack_an_answer(prepare):
    done = prepare(rows(user("a"), answer="b") + rows(user("c"), assistant("d"), answer="e"))
    assert done.shown == [f"<user>{q}<turn><assistant>⟦{a}<turn>⟧" for q, a in ("ab", "cd")]
    assert "1 row with a whole chat, so the completion beside it is not used" in done.said


PROMPT = [user("2+2?"), assistant("5"), user("No.")]


@pytest.mark.parametrize("prompt", [PROMPT, json.dumps(PROMPT)], ids=["list", "cell"])
@pytest.mark.parametrize(
    "completion",
    ["4", [assistant("4")], assistant("4"), [*PROMPT, assistant("4")]],
    ids=["text", "list", "turn", "whole chat"],
)
def test_an_assistants_turn_in_a_prompt_is_not_learnt(prepare, prompt, completion):
    assert prepare([{"prompt": prompt, "completion": completion}]).shown == ONLY_THE_SECOND


def test_a_prompt_without_its_completion_teaches_nothing(prepare):
    done = prepare([{"prompt": PROMPT, "completion": answer} for answer in ("4", None)])
    assert done.shown == ONLY_THE_SECOND
    assert "1 row skipped for having no answer to learn" in done.said


def test_a_system_column_that_loses_to_the_chats_own_message_is_named(prepare):
    done = prepare(rows(system("s"), user("a"), assistant("b"), system="t"))
    assert done.shown == ["<system>s<turn><user>a<turn><assistant>⟦b<turn>⟧"]
    assert "the system column is not used" in done.said


def test_a_stop_token_inside_an_answer_is_named(prepare):
    assert "with <turn> in an answer" in prepare(rows(user("a"), assistant("b<turn>c"))).said
