import json

import numpy as np
import pytest

import isotrain
from isotrain.workloads.text.tasks.words import tags_of, words_of


@pytest.mark.parametrize("written", [json.dumps, str, lambda x: str(np.array(x)), " ".join])
def test_a_list_is_read_however_it_was_written_into_a_cell(written):
    words = ["U.S.", "'s", '"', "a,b", "[1]", "\\", "é"] * 9
    assert words_of(written(words), "here") == tags_of(written(words[:1] + words), "")[1:] == words


def test_numbers_in_brackets_are_a_list_of_tags_but_not_of_words():
    assert tags_of("[3, 10]", "here") == tags_of("[ 3 10]", "here") == ["3", "10"]
    assert words_of("[ 3 ]", "here") == ["[", "3", "]"]


@pytest.mark.parametrize("cell", ["['O' 'O' ... 'O']", "[B-x, O]", "['O', 'O'"])
def test_a_list_of_tags_that_cannot_be_read_is_refused(cell):
    with pytest.raises(isotrain.InputError, match="line 2: the tags look like a list"):
        tags_of(cell, "line 2")


def test_a_tag_that_is_only_in_the_held_out_rows_is_known(train):
    rows = [{"tokens": ["w1", "w2"], "tags": ["O", f"B-{n}"]} for n in range(8)]
    run = train("token-classification", train_data=rows, eval_fraction=0.25, max_steps=1)
    assert len(json.loads((run.model / "config.json").read_text())["id2label"]) == 9
    answer = isotrain.predict(run, text="w1 (w2).")
    assert answer["tagged_words"] == ["w1", "(", "w2", ")."]
    assert len(answer["prediction"]) == 4
