"""Which spellings of a label are one class."""

from collections import Counter

import pytest

import isotrain
from isotrain.data.cache import Tally
from isotrain.workloads.text.tasks.labels import LabelNumbers, label_name, merge_spellings


def merged(*values):
    counts, notices = merge_spellings(Counter(label_name(value, "here") for value in values))
    return dict(counts), " ".join(notices)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (["12.0", "12", "12.0", "12.00", "12."], "12"),
        (["+1", "1"], "1"),
        (["-0.0", "0"], "0"),
        (["1.000000000000000000e+01", "1.00E+01", 10], "10"),
        (["True", "TRUE", "TRUE", True], "TRUE"),
    ],
)
def test_spellings_of_one_value_are_one_class_with_a_note(values, name):
    counts, said = merged(*values)
    assert counts == {name: len(values)}
    assert "are one class" in said


def test_a_number_and_its_text_are_the_same_label():
    assert merged(1, "1", 1.0, " 1 ") == ({"1": 4}, "")


def test_classes_that_only_have_a_point_lose_it_if_others_are_merged():
    assert merged("1", "1.0", "2.0", "2.5", "x")[0] == {"1": 2, "2": 1, "2.5": 1, "x": 1}


@pytest.mark.parametrize(
    "names",
    [
        ["01", "1"],
        ["1.0", "2.0", "10.0"],
        ["True", "False"],
        ["+1", "-1", "1-", "-", "."],
        ["9007199254740993.0", "9007199254740992"],
        ["1" * 5000, "1" * 5001],
    ],
)
def test_different_values_stay_as_typed_without_a_note(names):
    assert merged(*names) == (dict.fromkeys(names, 1), "")


@pytest.mark.parametrize(
    "names", [["1.1", "1.10"], ["10", "1e1"], ["1", "1,0"], ["Spam", "spam"], ["top up", "top_up"]]
)
def test_labels_that_look_alike_stay_apart_with_a_warning(names):
    counts, said = merged(*names)
    assert list(counts) == names
    assert f"{names[0]!r}, {names[1]!r}" in said


@pytest.mark.parametrize(("known", "label"), [("0.0", "0"), ("0", "0.0"), ("True", "true")])
def test_evaluation_finds_a_class_by_its_value(known, label):
    tally = Tally()
    assert LabelNumbers({0: "7", 1: known}, by_number=True).of([label], "line 2", tally) == [1]
    assert "another spelling (line 2)" in tally.sentences()[0]


@pytest.mark.parametrize("label", ["01", "1.10", "SPAM", "0"])
def test_a_label_that_may_be_another_class_is_refused(label):
    numbers = LabelNumbers(dict(enumerate(["1", "1.1", "Spam", "spam"])), by_number=True)
    with pytest.raises(isotrain.InputError, match=f"line 2: the label '{label}' is not among"):
        numbers.of([label], "line 2", Tally())


def test_mixed_spellings_give_the_split_and_the_model_of_a_clean_file(train, tmp_path):
    def run_on(*endings):
        labels = [f"{n}{endings[row % len(endings)]}" for n in (12, 3) for row in range(6)]
        path = tmp_path / f"{len(endings)}.csv"
        path.write_text("text,label\n" + "".join(f"w{n} w1,{x}\n" for n, x in enumerate(labels)))
        options = {"eval_fraction": 0.25, "class_weights": "balanced", "max_steps": 1}
        return train("classification", train_data=path, **options)

    clean, mixed = run_on(""), run_on(".0", "")
    assert mixed.record["fingerprints"] == clean.record["fingerprints"]
    assert mixed.model_bytes == clean.model_bytes


@pytest.mark.parametrize("labels", [["0.0", "1.0"], [0.5, 2.0], [True, False], ["TRUE", "FALSE"]])
def test_predictions_have_the_spelling_and_type_of_the_labels(train, labels):
    rows = [{"text": "w1", "label": label} for label in labels]
    run = train("classification", task="classification", train_data=rows, max_steps=1)
    assert repr(isotrain.predict(run, text="w1")["prediction"]) in map(repr, labels)
