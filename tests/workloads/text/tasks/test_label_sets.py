import csv
import re

import pandas as pd
import pytest

import isotrain
from isotrain.config.commands import TrainOptions
from isotrain.events import Notice
from isotrain.workloads.text.inputs import open_inputs
from isotrain.workloads.text.tasks.label_sets import looks_like_sets
from tests.support.tiny import write_rows

SETS = [["a", "b"], ["b"], [], ["a", "c"], ["c"], ["a"], ["a", "b", "c"]]
IDS = [["abc".index(name) for name in names] for names in SETS]
HOT = [[int(name in names) for name in "abc"] for names in SETS]
TASK = {"task": "multi-label"}


def texts(count):
    return [f"w{number} w1 w2" + " w3" * (number % 2) for number in range(count)]


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        rows = [[text, *row] for text, row in zip(texts(len(rows)), rows, strict=True)]
        csv.writer(file).writerows([["text", *header], *rows])
    return path


@pytest.fixture
def read(tiny):
    """`read(data)` gives the task's name, each training row's labels, and the notices."""

    def read(data, **options):
        events = []
        options = TrainOptions(**{"model": tiny.model("bert"), "train_data": data} | options)
        inputs = open_inputs(options, events.append)
        task, table = inputs.task, inputs.train[""]
        encoded = task.encoder(table, training=True, decimal=None)(next(table.batches(1000)))
        sets = [[task.describe_label(n) for n in e.get("label", ())] for e in encoded.examples]
        notices = [event.text for event in events if isinstance(event, Notice)]
        return task.name, sets, " ".join([*notices, *encoded.tally.sentences()])

    return read


@pytest.fixture
def cells(tmp_path):
    return lambda values: write_csv(tmp_path / "rows.csv", ["labels"], [[v] for v in values])


def as_rows(values, column="labels"):
    return [{"text": t, column: v} for t, v in zip(texts(len(values)), values, strict=True)]


@pytest.mark.parametrize(
    "spell",
    [
        ",".join,
        " ; ".join,
        "|".join,
        str,
        lambda names: str(names).replace("'", '"'),
        lambda names: str(names).replace(",", ""),
        lambda names: str(names).replace("'", ""),
        lambda names: str(tuple(names)),
        lambda names: "{" + ",".join(names) + "}",
        lambda names: "".join(f"{name}," for name in names * 2),
    ],
)
def test_a_cell_in_any_spelling(read, cells, spell):
    data = cells(map(spell, SETS))
    _, sets, notices = read(data, **TASK)
    assert sets == SETS
    assert "1 row with no label, read as a text to which no label applies" in notices
    # Earlier releases took each different cell for a class.
    name, _, notices = read(data)
    assert name == "classification"
    assert "give --task multi-label" in notices


@pytest.mark.parametrize("values", [IDS, HOT, [list(map(bool, row)) for row in HOT]])
def test_ids_and_multi_hot_lists_are_told_apart(read, cells, values):
    expected = [list(map(str, ids)) for ids in IDS]
    assert read(as_rows(values))[:2] == ("multi-label", expected)
    assert read(cells(values), **TASK)[1] == expected
    assert read(cells(",".join(map(str, row)) for row in values), **TASK)[1] == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([[0, 1], [1, 0]], [["1"], ["0"]]),
        ([[0, 1], [0, 1], [1]], [["0", "1"], ["0", "1"], ["1"]]),
        (["[0. 1. 1.]", "[1. 0. 0.]"], [["1", "2"], ["0"]]),
        ([["x", "y"], ["y", "n"]], [["x", "y"], ["n", "y"]]),
        (["Food, drink; Art", "Food, drink"], [["Art", "Food, drink"], ["Food, drink"]]),
        ([["a", "b"], "a", "c,d"], [["a", "b"], ["a"], ["c,d"]]),
        ([{"a": 1.0, "b": 0.0}, {"a": True, "b": True}], [["a"], ["a", "b"]]),
    ],
)
def test_what_one_cell_means_depends_on_its_column(read, values, expected):
    assert read(as_rows(values), **TASK)[1] == expected


def test_a_blank_beside_lists_is_skipped(read):
    _, sets, notices = read(as_rows([["a"], None, [], ["a", "b"]]))
    assert sets == [["a"], [], ["a", "b"]]
    assert "1 row skipped for having no label" in notices


@pytest.mark.parametrize("words", [(0, 1), ("FALSE", "TRUE"), ("No", "yes"), ("", "x"), (0.0, 1.0)])
def test_a_column_for_each_label(read, tmp_path, words):
    rows = [[n, *(words[flag] for flag in row)] for n, row in enumerate(HOT)]
    data = write_csv(tmp_path / "rows.csv", ["id", *"abc"], rows)
    name, sets, notices = read(data)
    assert (name, sets) == ("multi-label", SETS)
    assert "the column 'id' is not used" in notices
    _, sets, notices = read(data, label_column="A, c")
    assert sets == [[name for name in names if name != "b"] for names in SETS]
    assert "the columns 'id', 'b' are not used" in notices


def test_column_names_with_commas_survive_a_replay(train, tmp_path):
    data = write_csv(tmp_path / "rows.csv", ["a, or not", 'the "b"', "c"], HOT)
    run = train("classification", train_data=data, max_steps=2)
    assert run.record["recipe"]["label_column"] == '"a, or not",the "b",c'
    assert isotrain.replay(run, 2).matches
    assert isotrain.evaluate(run, data)["rows"] == len(HOT)


def test_the_advice_for_a_second_label_column_works(read, tmp_path):
    data = write_csv(tmp_path / "rows.csv", ["label", "label_2"], [["a", "b"], ["c", ""]])
    with pytest.raises(isotrain.InputError, match="multi-label --label-column label,label_2"):
        read(data)
    assert read(data, **TASK, label_column="label,label_2")[1] == [["a", "b"], ["c"]]


def test_other_formats_with_lists(read, tmp_path):
    pd.DataFrame(as_rows(SETS, "tags")).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet")[:2] == ("multi-label", SETS)
    (tmp_path / "rows.txt").write_text("__label__a __label__b w1 w2\n__label__b w3 w4\n")
    assert read(tmp_path / "rows.txt")[:2] == ("multi-label", SETS[:2])


def test_ids_that_look_like_decimals(read, cells, tmp_path):
    values = ["4,27", "4", "27", "6", "6,9", "9", "4,6", "27", "4", "6", "9"]
    assert read(cells(values), **TASK)[1][0] == ["4", "27"]
    name, _, notices = read(cells(values))
    assert name == "regression"
    assert "give --task multi-label" in notices

    # No number has two commas, so no earlier release trained on this file.
    lines = [f"{text}.\t{v}\tid{n}x\n" for n, (text, v) in
             enumerate(zip(texts(12), [*values, "6,9,27"], strict=True))]  # fmt: skip
    (tmp_path / "rows.tsv").write_text("".join(lines))
    name, sets, _ = read(tmp_path / "rows.tsv")
    assert (name, sets[-1]) == ("multi-label", ["6", "9", "27"])


@pytest.mark.parametrize(
    "values",
    [
        ["Food, drink", "Arts, culture", "Sport"],
        ["1", "1,5", "2", "2,5", "3", "3,5", "5"],
        ["1,2", "2,1", "1,3", "3,4", "4,2"],
    ],
)
def test_classes_and_amounts_with_commas_get_no_advice(values):
    assert not looks_like_sets(values)


def test_other_tasks_keep_their_data(read, tiny, tmp_path):
    tagged = [{"tokens": ["w1", "w2"], "labels": ["a", "b"]}]
    assert read(write_rows(tmp_path / "tags.jsonl", tagged))[0] == "token-classification"
    with pytest.raises(isotrain.InputError, match="--task token-classification"):
        read(as_rows([["a", "b", "a"], ["b", "b", "a", "a"]]))
    assert read(as_rows(SETS, "tags"), model=tiny.model("gpt2"))[0] == "causal-lm"
    assert read(write_csv(tmp_path / "a.csv", ["target", "b", "c"], HOT))[0] == "classification"
    with pytest.raises(isotrain.InputError, match=r"several labels.*--task multi-label"):
        read(as_rows(SETS), task="classification")


@pytest.mark.parametrize(
    ("values", "notice"),
    [
        (["a b", "a", "b"], "one label, though made of others: 'a b'"),
        ([4.27, "4", "6,9,27"], "one label, though made of others: '4.27'"),
        (["a", "b"], "No row has more than one label"),
        ([[1, 1, 0], [0, 1, 0]], "Labels that no training row has: '2'"),
    ],
)
def test_doubtful_labels_get_a_notice(read, values, notice):
    assert notice in read(as_rows(values), **TASK)[2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a,b", "a;b", "b"], "separates labels with ';', but 'a,b' seems to join labels"),
        ([[0, 1, 0], [1, 1, 0], [1, 0]], "line 4: the labels are '[1, 0]', but other rows have"),
        ([[0, 1, 0], [1, 1, 0], [0, 0, -1]], "line 4: the value for the label '2' is '-1'"),
        ([[0.1, 0.7], [0.9, 0.2]], "line 2: the value for the label '0' is '0.1'"),
        (["['a', 'b']", "['a', 'b"], "line 3: the labels look like a list, but can't be read"),
        (["", ""], "rows.csv has a label. Check --label-column"),
        ([[], []], "rows.csv has a label. Check --label-column"),
        (["a", "a"], "only the label 'a'"),
    ],
)
def test_bad_cells_are_refused(read, cells, values, message):
    with pytest.raises(isotrain.InputError, match=re.escape(message)):
        read(cells(values), **TASK)


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ([0, 2, 0], {}, "line 16: the value for the label 'b' is '2'"),
        ([0, "", 1], {}, "line 16: the value for the label 'b' is blank"),
        ([0, 0, 1], {"label_column": "a,d"}, "has no column 'd'"),
    ],
)
def test_bad_columns_are_refused(read, tmp_path, last, options, message):
    with pytest.raises(isotrain.InputError, match=re.escape(message)):
        read(write_csv(tmp_path / "rows.csv", "abc", [*HOT, *HOT, last]), **options)


def test_two_candidates_for_the_labels_are_refused(read, tmp_path):
    rows = [["|".join(names), *row] for names, row in zip(SETS, HOT, strict=True)]
    with pytest.raises(isotrain.InputError, match="are in 'kinds', or in the 0/1 columns 'a'"):
        read(write_csv(tmp_path / "rows.csv", ["kinds", *"abc"], rows), **TASK)


def test_dry_run_counts_the_labels_that_are_left_for_training(tiny):
    rows = as_rows([["a", "b"]] * 100 + [["a"]] * 299 + [["a", "lone"]])
    text = isotrain.dry_run(model=tiny.model("bert"), train_data=rows)
    assert "40 rows are held out of training" in text
    assert re.search(r"360  'a'\n +90  'b'\n +1  'lone'", text)
    assert "-> ⟦a, b⟧" in text
    assert "every threshold is 0.5" in isotrain.dry_run(
        model=tiny.model("bert"), train_data=rows[-9:]
    )
