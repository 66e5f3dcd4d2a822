import pytest

from isotrain import InputError
from tests.workloads.text.chat.turns import advice, assistant, rows, user

GOOD = ["<user>2+2?<turn><assistant>⟦4<turn>⟧"]
QUESTION, RIGHT, WRONG = user("2+2?"), assistant("4"), assistant("5")
PAIRS = {
    "text": {"prompt": "2+2?", "chosen": "4", "rejected": "5"},
    "other names": {"question": "2+2?", "Response Chosen": "4", "Response Rejected": "5"},
    "turns": {"prompt": [QUESTION], "chosen": [RIGHT], "rejected": [WRONG]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "2+2?"}],
        "chosen": {"from": "gpt", "value": "4"},
        "rejected": {"from": "gpt", "value": "5"},
    },
    "whole chats": {"prompt": "2+2?", "chosen": [QUESTION, RIGHT], "rejected": [QUESTION, WRONG]},
    "one rejected column": {"messages": [QUESTION, RIGHT], "rejected_response": "5"},
    "openai": {
        "input": {"messages": [QUESTION]},
        "preferred_output": [RIGHT],
        "non_preferred_output": [WRONG],
    },
}


@pytest.mark.parametrize("form", PAIRS)
def test_other_tasks_refuse_pairs_and_their_advice_learns_the_better_answer(prepare, form):
    with pytest.raises(InputError, match=r"is preference data.* give --task dpo") as error:
        prepare([PAIRS[form]], None, task="causal-lm")
    assert prepare([PAIRS[form]], **advice(error)).shown == GOOD


@pytest.mark.parametrize("task", ["sft", "causal-lm"])
@pytest.mark.parametrize("form", ["text", "sharegpt"])
def test_naming_a_task_does_not_say_which_answer_to_learn(prepare, form, task):
    with pytest.raises(InputError, match="is preference data"):
        prepare([PAIRS[form]], None, task=task)


def test_pairs_of_whole_texts_can_be_learnt_as_text(prepare):
    data = [{"chosen": "Human: 2+2? Assistant: 4", "rejected": "Human: 2+2? Assistant: 5"}]
    data = [data[0] | {"source": "tests"}]
    with pytest.raises(InputError, match=r"which column .* is the prompt"):
        prepare(data, None, completion_column="chosen")
    with pytest.raises(InputError, match=r"is the prompt.* better answers alone") as error:
        prepare(data, None, ignore_columns=["source"])
    assert prepare(data, None, **advice(error)).shown == ["H⟦uman: 2+2? Assistant: 4<end>⟧"]


def test_pairs_are_refused_as_evaluation_data_too(prepare):
    with pytest.raises(InputError, match="is preference data"):
        prepare(rows(QUESTION, RIGHT), eval_data=[PAIRS["sharegpt"]])


@pytest.mark.parametrize(
    ("good", "bad"), [(True, False), ("TRUE", "FALSE"), (1, 0), (1, -1), ("Good", "Bad")]
)
@pytest.mark.parametrize("chats", [True, False])
def test_answers_labelled_as_bad_are_never_learnt(prepare, chats, good, bad):
    def row(answer, label):
        pair = {"prompt": "2+2?", "completion": answer["content"]}
        return ({"messages": [QUESTION, answer]} if chats else pair) | {"label": label}

    data = [row(RIGHT, good), row(WRONG, bad)]
    with pytest.raises(InputError, match=r"row 2: .* preference data") as error:
        prepare(data)
    done = prepare(data, **advice(error, 0))
    assert done.shown == GOOD
    assert "1 row skipped for being labelled as a bad answer" in done.said
    assert len(prepare(data, **advice(error, 1)).examples) == 2


def test_columns_of_flags_are_not_preferences(prepare):
    row = {"prompt": "2+2?", "completion": "4", "accepted": "yes", "rejected": "no", "label": "sum"}
    assert prepare([row]).shown == GOOD


def test_a_bad_answer_after_many_rows_without_a_label_is_found(prepare):
    data = rows(QUESTION, RIGHT) * 1001 + rows(QUESTION, WRONG, label=False)
    with pytest.raises(InputError, match=r"row 1,?002: .* preference data"):
        prepare(data)
    assert prepare(data, task="sft").shown == GOOD * 1001
