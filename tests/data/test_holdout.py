import random
from collections import Counter

import pytest

from isotrain.data.holdout import split
from isotrain.data.sources import open_table
from tests.support.tables import rows_of


def halves(rows, fraction, seed=0, **options):
    def strata(batch):
        return batch.columns.get("label", [""] * len(batch))

    train, held_out, notices = split(open_table(rows), fraction, seed, strata, **options)
    return rows_of(train), rows_of(held_out), notices


def texts(rows):
    return [row["text"] for row in rows]


@pytest.mark.parametrize(
    ("seed", "expected"),
    [(0, [3, 12, 15, 25, 30, 32, 34, 35, 37, 39]), (7, [1, 3, 6, 8, 10, 11, 14, 21, 24, 25])],
)
def test_rows_without_copies_are_split_as_stored_runs_expect(seed, expected):
    rows = [{"text": f"row {n}", "label": "cab"[n * n % 3 + n % 2]} for n in range(40)]
    _, held_out, notices = halves(rows, 0.25, seed)
    assert (texts(held_out), notices) == ([f"row {n}" for n in expected], [])

    first, second = expected[:2]
    rows[second]["text"] = rows[first]["text"]
    assert halves(rows, 0.25, seed)[1] == [rows[n] for n in expected]


def test_repeated_rows_stay_on_one_side_and_the_share_is_kept():
    rows = [{"text": f"row {n}", "label": "ab"[n % 2]} for n in range(20)] * 5
    train, held_out, notices = halves(rows, 0.2)
    assert not {*texts(train)} & {*texts(held_out)}
    assert Counter(row["label"] for row in held_out) == {"a": 10, "b": 10}
    assert "80 rows of 100 with the same input as an earlier row" in notices[0]


@pytest.mark.parametrize("seed", range(20))
def test_copies_in_another_case_or_with_another_label_stay_together(seed):
    generator = random.Random(seed)
    rows = [
        {
            "text": generator.choice(["row {}", " Row {}\n"]).format(generator.randrange(300)),
            "label": generator.choice("aaaabbc"),
        }
        for _ in range(400)
    ]
    train, held_out, _ = halves(rows, 0.2, seed)
    inputs = [{text.strip().lower() for text in texts(side)} for side in (train, held_out)]
    assert not inputs[0] & inputs[1]
    assert (len(train), len(held_out)) == (320, 80)
    held = Counter(row["label"] for row in held_out)
    for label, size in Counter(row["label"] for row in rows).items():
        assert abs(held[label] - size * 0.2) <= 1
    assert halves(rows, 0.2, seed)[1] == held_out


@pytest.mark.parametrize("seed", range(10))
def test_a_common_input_and_a_class_of_one_input_are_kept_for_training(seed):
    rows = [{"text": f"row {n}", "label": "a"} for n in range(50)]
    rows += [{"text": "n/a", "label": "a"}] * 40 + [{"text": "rare", "label": "b"}] * 10
    held_out = texts(halves(rows, 0.2, seed)[1])
    assert not {"n/a", "rare"} & {*held_out}
    assert 18 <= len(held_out) <= 20


def test_chats_that_differ_only_in_their_last_answer_are_copies():
    rows = [
        {"prompt": [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": answer}]}
        for answer in "xyz"
        for n in range(10)
    ]
    train, held_out, _ = halves(rows, 0.3)
    asked = [{row["prompt"][0]["content"] for row in side} for side in (train, held_out)]
    assert (len(asked[0]), len(asked[1])) == (7, 3)


def test_blank_rows_are_not_copies_of_each_other():
    assert halves([text for n in range(20) for text in ("", f"row {n}")], 0.5)[2] == []


def test_copies_are_split_with_a_warning_if_every_class_has_one_input():
    rows = [{"text": "x", "label": "a"}, {"text": "y", "label": "b"}] * 10
    _, held_out, notices = halves(rows, 0.2)
    assert len(held_out) == 4
    assert "copies are on both sides" in notices[0]


@pytest.mark.parametrize("fraction", [0.1, 0.3])
def test_a_whole_prompt_is_not_held_out_if_that_is_far_from_the_fraction(fraction):
    rows = [{"prompt": f"q{n % 2}", "completion": f"a{n}"} for n in range(100)]
    _, held_out, notices = halves(rows, fraction)
    without_copies = halves([row | {"prompt": row["completion"]} for row in rows], fraction)[1]
    assert [row["completion"] for row in held_out] == [row["prompt"] for row in without_copies]
    assert len(held_out) == 100 * fraction
    assert "copies are on both sides" in notices[0]


def test_the_held_out_part_does_not_shrink_to_the_few_rows_without_copies():
    rows = [{"prompt": "rare" if n < 2 else "usual", "completion": f"a{n}"} for n in range(100)]
    assert len(halves(rows, 0.2)[1]) == 20


@pytest.mark.parametrize("as_chat", [False, True])
def test_exact_copies_stay_together_when_inputs_cannot(as_chat):
    rows = [{"prompt": f"q{n % 2}", "completion": f"a{n}"} for n in range(50)] * 2
    if as_chat:
        roles = {"prompt": "user", "completion": "assistant"}
        rows = [{"prompt": [{"role": roles[k], "content": row[k]} for k in row]} for row in rows]
    train, held_out, notices = halves(rows, 0.1)
    assert len(held_out) == 10
    assert not any(row in train for row in held_out)
    assert "the same label or answer stay on one side" in notices[0]


@pytest.mark.parametrize("separator", ["\n", " ", ""])
@pytest.mark.parametrize("count", [1, 3])
def test_the_end_of_each_long_text_is_held_out(separator, count):
    documents = [separator.join(f"{d}w{n:03}" for n in range(999)) for d in range(count)]
    train, held_out, notices = halves(documents, 0.1, cut_texts=True)
    for document, head, tail in zip(documents, texts(train), texts(held_out), strict=True):
        assert head + tail == document
        assert len(tail) / len(document) == pytest.approx(0.1, abs=0.002)
        assert not separator or head.split() + tail.split() == document.split()
    assert "the last 10% of" in notices[0]


def test_whole_texts_are_held_out_when_there_are_enough():
    documents = [f"{n} " * 500 for n in range(10)]
    train, held_out, _ = halves(documents, 0.1, cut_texts=True)
    assert (len(held_out), sorted(texts(train + held_out))) == (1, documents)
