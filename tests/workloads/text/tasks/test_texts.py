import pytest

from isotrain import InputError
from isotrain.data.sources import open_table
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.texts import text_columns

LONG = [f"a longer text that goes on for a good many words, number {n}" for n in range(30)]
SHORT = [f"Little Town {n}" for n in range(30)]
SENTENCES = [f"five words in row {n}" for n in range(30)]
PHRASES = [f"Just a few {n}" for n in range(30)]
DATES = [f"Mon Mar {n + 1} 10:00:00 +0000 2020" for n in range(30)]


def choose(columns, **named):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return list(text_columns(ColumnGuesser(open_table(rows), named), []).values())


@pytest.mark.parametrize(
    "others",
    [
        {"Location": SHORT},
        {"UserName": range(30), "ScreenName": SHORT, "Location": SHORT, "TweetAt": DATES},
        {"author": SHORT},
        {"author_name": SHORT},
        {"full_name": SHORT},
        {"address": [f"{n} Long Hill Road, Little Town" for n in range(30)]},
        {"user_description": LONG},
        {"wann": DATES},
    ],
)
def test_who_where_and_when_are_not_part_of_the_text(others):
    assert choose(others | {"OriginalTweet": LONG}) == ["OriginalTweet"]


@pytest.mark.parametrize(
    "columns",
    [
        {"column_1": SENTENCES, "column_2": LONG},
        {"Title": SHORT, "Description": LONG},
        {"question": SHORT, "passage": LONG},
        {"question": SENTENCES, "sentence": LONG},
        {"left_name": SHORT, "right_name": SHORT},
        {"anchor": SHORT, "phrase": SHORT},
        {"query": PHRASES, "product_name": SENTENCES},
        {"product_name": SHORT, "review_text": LONG},
        {"context": LONG, "reply": PHRASES},
        {"q1": SHORT, "q2": LONG},
        {"job": PHRASES, "resume": LONG},
        {"user": SENTENCES, "assistant": LONG},
    ],
)
def test_two_texts_that_belong_together_are_a_pair(columns):
    assert choose(columns) == list(columns)


def test_a_usual_name_is_the_whole_input():
    assert choose({"title": SHORT, "body": LONG}) == ["body"]


def test_a_short_text_of_unknown_meaning_is_asked_about():
    columns = {"Ort": SHORT, "Beitrag": LONG}
    with pytest.raises(InputError, match=r"'Ort' or 'Beitrag'.*--text-column.*--text-pair-column"):
        choose(columns)
    assert choose(columns, text="Beitrag") == ["Beitrag"]
    assert choose(columns, text="Ort", text_pair="Beitrag") == ["Ort", "Beitrag"]
