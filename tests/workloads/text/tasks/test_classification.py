import csv

import pandas as pd
import pytest
import transformers

import isotrain
from tests.support.tiny import make_rows, write_rows


def label_names(run):
    return list(transformers.AutoConfig.from_pretrained(run.model).id2label.values())


def test_labels_and_other_values_stay_as_typed(train, tmp_path):
    labels = ["NA", "None", "null", "01", "1", "1.1", "1.10", "2.0"]
    rows = [{"id": "007", "text": "nan", "label": label} for label in labels]
    data = tmp_path / "rows.csv"
    data.write_text("id,text,label\n" + "".join(",".join(r.values()) + "\n" for r in rows))
    run = train("classification", train_data=data, max_steps=1)
    assert sorted(label_names(run)) == sorted(labels)
    isotrain.predict(run, data, output=tmp_path / "out.csv")
    written = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [{name: row[name] for name in rows[0]} for row in written] == rows


def test_labels_that_look_the_same_are_the_same(train, capsys):
    labels = ["café", "cafe\u0301", " café\xa0", "Café"]
    run = train("classification", train_data=[{"text": "w1", "label": x} for x in labels], epochs=1)
    assert label_names(run) == ["Café", "café"]
    assert "differ only in case" in capsys.readouterr().err


def test_integer_labels_are_in_numeric_order_and_come_back_as_integers(train):
    rows = [{"text": f"w{n}", "label": label} for n, label in enumerate([10, 2, -1, 2])]
    run = train("classification", train_data=rows, max_steps=1)
    assert label_names(run) == ["-1", "2", "10"]
    assert isotrain.predict(run, text="w1")["prediction"] in (-1, 2, 10)


def test_training_goes_on_from_a_classifier_that_knows_the_labels(train):
    first = train("classification", max_steps=2)
    rows = [row for row in make_rows("classification", 9) if row["label"] != "low"]
    again = train("classification", model=first.model, train_data=rows, learning_rate=0, epochs=1)
    assert again.model_bytes == first.model_bytes
    rows = [{"text": "w1", "label": label} for label in "abcd"]
    other = train("classification", model=first.model, train_data=rows, epochs=1)
    assert label_names(other) == list("abcd")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoder_without_a_padding_token_classifies_each_row_as_if_alone(train, tiny, family):
    run = train("classification", model=tiny.model(family), max_steps=3, workers=2)
    texts = ["w1", "w2 w3 w4 w5 w6 w7"]
    expected = transformers.pipeline("text-classification", str(run.model))(texts)
    rows = isotrain.predict(run, [*texts, ""])[:2]
    assert [r["score"] for r in rows] == pytest.approx([a["score"] for a in expected], abs=1e-5)


def test_the_held_out_split_is_stratified_and_seeded(train, tmp_path):
    labels = ["big"] * 40 + ["small"] * 8 + ["lone"]
    rows = [{"text": f"w{n % 40} w{n // 40}", "label": label} for n, label in enumerate(labels)]
    options = {"train_data": write_rows(tmp_path / "rows.jsonl", rows), "eval_fraction": 0.25}
    shown = isotrain.dry_run(**train.options("classification", **options))
    for expected in ("30  'big'", "6  'small'", "1  'lone'", "Evaluation: 12 rows", "Overlap: 0 "):
        assert expected in shown
    runs = [train("classification", max_steps=1, seed=seed, **options) for seed in (0, 0, 1)]
    first, same, other = (run.record["fingerprints"]["eval_data"] for run in runs)
    assert first == same != other


def test_the_defaults_learn(tiny, tmp_path):
    data = tiny.data("classification", 150)
    options = {"eval_fraction": 0.2, "from_scratch": True, "threads_per_worker": 1}
    result = isotrain.train(
        model=tiny.model("bert"), train_data=data, output_dir=tmp_path / "run", **options
    )
    assert result.metrics["eval_accuracy"] > result.metrics["eval_majority_accuracy"] + 0.2


def test_numbers_stand_for_named_classes_only_in_a_model_from_elsewhere(train):
    run, rows = train("classification", max_steps=1), [{"text": "w1", "label": 2}]
    with pytest.raises(isotrain.InputError, match="the label '2' is not among the model's"):
        isotrain.evaluate(run, rows)
    by_name = isotrain.evaluate(run, [{"text": "w1", "label": "top"}])
    (run.model / "isotrain.json").unlink()
    assert isotrain.evaluate(run.model, rows) == by_name


def test_integer_labels_stay_integers_in_a_frame_with_a_blank(train):
    frame = pd.DataFrame({"text": ["w1", "w2", "w3"], "label": [10, None, 2]})
    run = train("classification", train_data=frame, max_steps=1, task="classification")
    assert label_names(run) == ["2", "10"]
    assert isotrain.predict(run, text="w1")["prediction"] in (2, 10)
