"""From a row of preference data to the two sequences that dpo learns from."""

import json

import pytest

from isotrain import InputError
from tests.workloads.text.chat.test_preferences import PAIRS, QUESTION, RIGHT, WRONG
from tests.workloads.text.chat.turns import assistant, system, user

ANSWERS = "<assistant>⟦4<turn>⟧\nrather than\n⟦5<turn>⟧"
SHOWN = ["<user>2+2?<turn>" + ANSWERS]
EARLIER = [user("Hi"), assistant("Yes?")]
FORMS = PAIRS | {
    "implicit prompt": {"chosen": [QUESTION, RIGHT], "rejected": [QUESTION, WRONG]},
    "json cells": {"chosen": json.dumps([QUESTION, RIGHT]), "rejected": json.dumps([WRONG])},
    "ultrafeedback": PAIRS["whole chats"] | {"messages": [QUESTION, RIGHT], "score_chosen": 8},
    "alpaca": {"instruction": "2+2?", "output": "4", "rejected_response": "5"},
    "transcripts": {
        "chosen": "\n\nHuman: 2+2?\n\nAssistant: 4",
        "rejected": "\n\nHuman: 2+2?\n\nAssistant: 5",
    },
    "transcript as the prompt": PAIRS["text"] | {"prompt": "Human: 2+2?\n\nAssistant:"},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_infers_dpo_and_gives_the_same_pair(prepare, form):
    done = prepare([FORMS[form]])
    assert (done.task.name, done.shown) == ("dpo", SHOWN)
    assert "Training data" not in done.said


def test_columns_can_be_named(prepare):
    row = {"q": "2+2?", "a": "4", "b": "5"}
    assert prepare([row], prompt_column="q", chosen_column="a", rejected_column="b").shown == SHOWN


@pytest.mark.parametrize("beside", [{}, {"prompt": "2+2?"}, {"prompt": [QUESTION]}])
def test_only_the_last_answer_counts_and_a_prompt_beside_it_is_not_repeated(prepare, beside):
    start = [system("Add."), *EARLIER, QUESTION]
    done = prepare([{"chosen": [*start, RIGHT], "rejected": [*start, WRONG]} | beside])
    same = prepare([{"prompt": start, "chosen": "4", "rejected": "5"}])
    assert done.shown == same.shown
    assert done.shown[0].endswith("<assistant>Yes?<turn>" + SHOWN[0])
    assert done.shown[0].count("2+2?") == 1


@pytest.mark.parametrize("prompt", [EARLIER, [*EARLIER, QUESTION]])
def test_answers_with_the_last_request_keep_the_earlier_turns_of_the_prompt(prepare, prompt):
    done = prepare([PAIRS["whole chats"] | {"prompt": prompt}])
    assert done.shown == ["<user>Hi<turn><assistant>Yes?<turn>" + SHOWN[0]]
    assert "Training data" not in done.said


@pytest.mark.parametrize(
    ("row", "note"),
    [
        (PAIRS["text"] | {"prompt": [QUESTION, assistant("6")]}, "an answer at the end of the"),
        (PAIRS["whole chats"] | {"prompt": "3+3?"}, "a whole chat that lacks the prompt"),
    ],
)
def test_what_is_left_out_of_a_prompt_is_counted(prepare, row, note):
    done = prepare([row])
    assert done.shown == SHOWN
    assert f"1 row with {note}" in done.said


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rejected": "4"}, "for having the same answer twice"),
        ({"rejected": ""}, "for lacking one of the two answers"),
        ({"chosen": None}, "for lacking one of the two answers"),
        ({"prompt": [*EARLIER, QUESTION], "chosen": " "}, "for lacking one of the two answers"),
        ({"chosen": [QUESTION]}, "for lacking one of the two answers"),
        ({"prompt": []}, "for having no prompt"),
        ({"rejected": [user("2+3?"), WRONG]}, "for having two chats that differ before their last"),
        ({"prompt": "?" * 60}, "for having no answer within --max-length 60"),
        ({"chosen": "x" * 60 + "4", "rejected": "x" * 60}, "for having no difference between"),
    ],
)
def test_a_pair_without_a_preference_is_skipped_and_counted(prepare, changes, reason):
    done = prepare([PAIRS["text"], PAIRS["text"] | changes], max_length=60)
    assert done.shown == SHOWN
    assert f"1 row skipped {reason}" in done.said


def test_a_long_pair_keeps_its_whole_prompt_on_both_sides(prepare):
    data = [PAIRS["text"], PAIRS["text"] | {"rejected": "5" * 60}]
    done = prepare(data, max_length=25)
    assert done.shown[1] == SHOWN[0].replace("5<turn>", "555")
    assert "1 row cut to 25 tokens" in done.said
    assert prepare(data, max_length=25, overlong="drop").shown == SHOWN
    with pytest.raises(InputError, match=r"row 2: the row has 83 tokens and --max-length is 25"):
        prepare(data, max_length=25, overlong="error")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a", "completion": "b"}, {"task": "dpo"}, "no column of rejected answers"),
        ({"prompt": "a", "rejected": "b"}, {"task": "dpo"}, "Name it with --chosen-column"),
        (PAIRS["text"], {"chosen_column": "chosen", "rejected_column": "chosen"}, "both"),
        (PAIRS["text"] | {"rejected": "4"}, {}, "Nothing .* left .* the same answer twice"),
        (PAIRS["text"] | {"rejected": [{"role": "me", "content": "5"}]}, {}, "row 1.*unknown role"),
        (PAIRS["text"], {"from_scratch": True}, "Drop --from-scratch"),
    ],
)
def test_bad_input_is_refused(prepare, row, options, message):
    with pytest.raises(InputError, match=message):
        prepare([row], **options)
