"""Every column and row of the data is used, named as unused, or refused."""

import re
import shlex
import shutil

import pandas as pd
import pytest

import isotrain
from isotrain import InputError
from isotrain.commands.dry_run import dry_run
from isotrain.commands.train import train as train_command
from isotrain.config.commands import TrainOptions
from isotrain.events import Notice, TrainingStarted
from tests.support.tiny import write_rows

ROWS = [{"text": f"w{n} w{n % 3} w1", "label": "ab"[n % 2]} for n in range(20)]
MARKED = [row | {"split": "train" if n < 14 else "test"} for n, row in enumerate(ROWS)]


def with_column(name, values):
    return [row | {name: values[n % len(values)]} for n, row in enumerate(ROWS)]


def advice(message, option):
    """The option that a message suggests, as keywords."""
    value = shlex.split(re.search(rf"give {option} ('[^']*'|[^ ]+)\.", str(message))[1])[0]
    return {option[2:].replace("-", "_"): value}


@pytest.fixture
def shown(tiny):
    def describe(rows, family="bert", **options):
        return isotrain.dry_run(model=tiny.model(family), train_data=rows, **options)

    return describe


def test_clean_data_gets_no_notice_about_its_rows_or_columns(shown):
    assert "the list" not in shown(ROWS, eval_fraction=0.2)


def test_late_keys_and_columns_of_some_files_are_named(shown, tmp_path):
    write_rows(tmp_path / "a.jsonl", [*ROWS * 60, ROWS[0] | {"note": "late"}])
    write_rows(tmp_path / "b.jsonl", with_column("id", range(20)))
    text = shown(tmp_path, eval_data=[{"text": "w39", "label": "a", "source": "x"}])
    assert f"{tmp_path}: the columns 'note', 'id' are not used." in text
    assert "the list: the column 'source' is not used." in text


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("sample_weight", [1, 2.5]),
        ("weight", ["0", "1"]),
        ("Weight", ["0,2", "1"]),
        ("Sample Weight", [3, 1]),
        ("loss_mask", [[0, 1, 1]]),
        ("label_2", ["", "c"]),
    ],
)
def test_a_column_that_changes_what_a_row_teaches_is_refused_until_ignored(shown, name, values):
    rows = with_column(name, values)
    with pytest.raises(InputError, match=repr(name)) as raised:
        shown(rows)
    assert "Training: 20 rows" in shown(rows, **advice(raised.value, "--ignore-columns"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("weight", [0.4, 1, 12.5]),
        ("weight", ["2 kg", "1 lb"]),
        ("sample_weight", [1.0]),
        ("label_text", ["bad", "good"]),
        ("label_2", ["a", "b"]),
        ("rating", [1, 5]),
    ],
)
def test_a_column_that_changes_nothing_is_only_named(shown, name, values):
    assert f"the column {name!r} is not used." in shown(with_column(name, values))


def test_ignored_columns_are_not_guessed_and_must_exist(shown):
    rows = with_column("mood", ["up", "down"])
    assert "label from 'mood'" in shown(rows, ignore_columns="Label")
    with pytest.raises(InputError, match=r"no column 'mod'.*Did you mean 'mood'.*--ignore-columns"):
        shown(rows, ignore_columns="mod")
    with pytest.raises(InputError, match="'mood' is in --ignore-columns"):
        shown(rows, ignore_columns="mood", label_column="mood")


def test_the_advice_on_a_split_column_works(shown):
    text = shown(MARKED)
    assert "14 rows as 'train', which are read, and 6 rows as 'test', which are not." in text
    assert "Training: 14 rows" in text
    assert "not used" not in text
    evaluated = shown(MARKED, **advice(text, "--eval-split"))
    assert "Training: 14 rows" in evaluated
    assert "Evaluation: 6 rows" in evaluated
    assert "Training: 20 rows" in shown(MARKED, **advice(text, "--train-split"))
    assert "Training: 7 rows" in shown(MARKED, eval_fraction=0.5)
    assert "Training: 6 rows" in shown(MARKED, train_split="test")


def test_is_valid_is_the_label_only_if_there_is_no_other(shown):
    rows = with_column("is_valid", [False, False, False, True])
    assert "Training: 15 rows" in shown(rows)
    unlabelled = [{"text": row["text"], "is_valid": row["is_valid"]} for row in rows]
    assert "label from 'is_valid'" in shown(unlabelled)
    assert "Training: 15 rows" in shown(unlabelled, "gpt2")


def test_evaluate_selects_held_out_rows_and_predict_answers_all(train, capsys):
    run = train("classification", train_data=MARKED, max_steps=1)
    frame = pd.DataFrame(MARKED).assign(id=range(20))
    assert isotrain.evaluate(run, frame)["rows"] == 6
    assert "the column 'id' is not used." in capsys.readouterr().err
    assert isotrain.evaluate(run, frame, split="train")["rows"] == 14
    capsys.readouterr()
    every = isotrain.predict(run, frame, ignore_columns="id")
    assert list(every.columns) == [*frame.columns, "prediction", "score"]
    assert len(every) == 20
    assert "not used" not in capsys.readouterr().err
    pd.testing.assert_frame_equal(isotrain.predict(run, frame, split="test"), every[14:])


def test_one_long_text_is_split_with_no_token_on_both_sides(shown, tmp_path):
    (tmp_path / "book.txt").write_text("w1 w2 w3 w4\n" * 90 + "w5 w6 w7 w8\n" * 10)
    text = shown(tmp_path / "book.txt", "gpt2", text_unit="file", eval_fraction=0.1, max_length=60)
    assert "the last 10% of its text is held out" in text
    assert "451 tokens" in text  # 90 lines of five tokens, and the end token.
    assert "Evaluation: 1 rows make 1 examples" in text


def test_a_held_out_text_that_is_far_too_long_is_announced(shown):
    texts = ["w1 " * 400, "w2 w3"]
    both = "".join(shown(order, "gpt2", eval_fraction=0.3) for order in (texts, texts[::-1]))
    assert both.count("Whole texts are held out, and they have 99% of all tokens.") == 1


class StartedError(Exception):
    pass


def notices_of(command, options):
    notices = []

    def listen(event):
        if isinstance(event, TrainingStarted):
            raise StartedError
        if isinstance(event, Notice):
            notices.append(event.text)

    if command is dry_run:
        return dry_run(TrainOptions(**options), listen).split("\n\n")[0].splitlines()
    with pytest.raises(Exception, match=r"^$|StartedError"):
        command(TrainOptions(**options), listen)
    return notices


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (ROWS * 3, {"eval_fraction": 0.2}, "40 rows of 60 with the same input"),
        (ROWS, {"eval_data": [ROWS[3] | {"label": "a"}]}, "1 row with the same input as a train"),
        (MARKED, {"eval_split": "test"}, "marks 6 rows as 'test', which are read"),
        (with_column("id", range(20)), {"max_length": 4}, "20 rows cut to 4 tokens"),
    ],
)
def test_a_real_run_gives_the_notices_of_a_dry_run_whatever_is_cached(
    train, tmp_path, monkeypatch, rows, options, expected
):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = train.options("classification", train_data=data, **options)
    cold = notices_of(dry_run, options)
    assert any(expected in notice for notice in cold)
    assert notices_of(train_command, options)[: len(cold)] == cold

    moved = options | {"train_data": shutil.copy(data, tmp_path / "moved.jsonl")}
    assert notices_of(dry_run, moved) == [n.replace("rows.jsonl", "moved.jsonl") for n in cold]
