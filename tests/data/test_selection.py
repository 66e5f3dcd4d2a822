import pytest

from isotrain import InputError
from isotrain.config.reading import Reading
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.selection import select
from tests.support.tables import rows_of


def chosen(source, split=None, **reading):
    data = select(
        source, Reading(**reading), split, Purpose(), expected=(), taken=lambda _: ["label"]
    )
    return [int(row["n"]) for row in rows_of(data.rows)], data.notes


def table(**columns):
    rows = enumerate(zip(*columns.values(), strict=True))
    return [{"n": n} | dict(zip(columns, row, strict=True)) for n, row in rows]


@pytest.mark.parametrize(
    "columns",
    [
        {"split": ["train", "test", "train"]},
        {"Set": ["TRAIN", "Dev", " Train "]},
        {"partition": ["training", "validation", "training"]},
        {"Usage": ["Training", "PublicTest", "Training"]},
        {"data_split": ["train2017", "val2017", "train2014"]},
        {"origin": ["train", "holdout", "train"]},
        {"split": [None, "test", ""]},
        {"is_test": [0, 1, 0]},
        {"is_valid": ["False", "True", "False"]},
        {"IsTrain": [True, False, True]},
        {"is_test": ["no", "no", "no"], "is_valid": ["no", "yes", ""]},
    ],
)
def test_a_column_marks_the_training_rows_and_the_held_out_ones(columns):
    rows, notes = chosen(table(**columns))
    assert rows == [0, 2]
    assert repr(next(iter(columns))) in notes[0]
    assert chosen(table(**columns), HELD_OUT)[0] == [1]
    assert chosen(table(**columns), "train")[0] == [0, 2]


@pytest.mark.parametrize(
    "columns",
    [
        {"set": ["Alpha", "Beta", "Alpha"]},
        {"set": ["train", "bus", "car"]},
        {"usage": ["a test drive", "for the train", "daily"]},
        {"split": ["left", "right", "left"]},
        {"stage": ["dev", "test", "prod"]},
        {"vehicle": ["train", "train", "train"]},
        {"label": ["train", "test", "train"]},
        {"is_valid": [True, True, False]},
        {"split": ["train", "train", "train"]},
    ],
)
def test_a_column_that_marks_no_held_out_rows_is_left_alone(columns):
    assert chosen(table(**columns)) == ([0, 1, 2], [])


@pytest.mark.parametrize("name", ["split", "kind"])
def test_test_rows_are_found_after_thousands_of_others(name):
    rows = table(**{name: ["train"] * 5000 + ["test"] * 3})
    assert chosen(rows)[0] == list(range(5000))
    assert chosen(rows, "test")[0] == [5000, 5001, 5002]


def test_a_split_key_that_first_appears_late_is_found():
    rows = [{"n": n} for n in range(3000)] + [{"n": 3000, "split": "test"}]
    assert chosen(rows)[0] == list(range(3000))


def test_splits_are_named_as_in_a_folder():
    rows = table(split=["train", "dev", "test", "test_hard", "unsup"])
    wanted = {None: [0], HELD_OUT: [1], "validation": [1], "Test": [2], "unsup": [4]}
    assert {split: chosen(rows, split)[0] for split in wanted} == wanted
    with pytest.raises(InputError, match=r"no row as 'tset'.*'dev', 'test'.*Did you mean 'test'"):
        chosen(rows, "tset")


def test_held_out_rows_alone_are_trained_on_only_if_asked_for():
    rows = table(split=["dev", "test"])
    with pytest.raises(InputError, match=r"no row as 'train'.*--train-split"):
        chosen(rows)
    assert chosen(rows, "dev")[0] == [0]
    assert chosen(rows, ignore_columns="split") == ([0, 1], [])
    assert "marks 1 row as 'test'. All of them are read." in chosen(rows[1:])[1][0]


def test_a_folder_of_splits_may_mark_more_of_them_in_a_column(tmp_path):
    (tmp_path / "train.csv").write_text("n,split\n0,train\n1,dev\n")
    (tmp_path / "test.csv").write_text("n,split\n2,test\n")
    assert [chosen(tmp_path, split)[0] for split in (None, "dev", "test")] == [[0], [1], [2]]
