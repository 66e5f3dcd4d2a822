"""--unseen-labels wrong scores as scikit-learn and seqeval do, and keeps the loss finite."""

import math

import pytest
import seqeval.metrics
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import isotrain
from isotrain import InputError
from tests.commands.evaluate.cases import assert_logged, errors_of, label_sets, line_of, train_task
from tests.support.tiny import make_rows, write_rows


def predictions(run, rows):
    return [row["prediction"] for row in isotrain.predict(run, rows)]


def test_classes_in_training_and_afterwards(train, tmp_path, capsys):
    known = make_rows("classification", 12, seed=2)
    rows = known + [{"text": "w1", "label": label} for label in ("new", "newer", "new")]
    data = write_rows(tmp_path / "held.jsonl", rows)
    with pytest.raises(InputError, match=r"line 13: the label 'new'.*--unseen-labels wrong"):
        train("classification", max_steps=2, eval_data=data)
    run = train("classification", max_steps=2, eval_data=data, unseen_labels="wrong")
    assert run.model_bytes == train("classification", max_steps=2).model_bytes
    assert_logged(run, isotrain.evaluate(run))
    with pytest.raises(InputError, match="--unseen-labels wrong"):
        isotrain.evaluate(run, rows)

    capsys.readouterr()
    metrics, errors = errors_of(run, tmp_path, rows, unseen_labels="wrong")
    assert "3 rows with a label that the model lacks" in capsys.readouterr().err
    truth, found = [row["label"] for row in rows], predictions(run, rows)
    assert (metrics["rows"], metrics["accuracy"]) == (15, accuracy_score(truth, found))
    assert metrics["macro_f1"] == f1_score(truth, found, average="macro")
    assert metrics["loss"] == pytest.approx(isotrain.evaluate(run, known)["loss"], abs=1e-6)
    assert [(line_of(e), e["loss"]) for e in errors[:3]] == [(13, None), (14, None), (15, None)]


def test_data_in_which_every_label_is_new_is_all_wrong(train, tiny, tmp_path):
    new = write_rows(tmp_path / "new.jsonl", [{"text": f"w{n}", "label": "new"} for n in range(3)])
    sources = {"old": tiny.data("classification", 12, 1), "new": new}
    run = train("classification", max_steps=2, eval_data=sources, unseen_labels="wrong")
    assert (run.column("eval_new_accuracy"), run.column("eval_new_loss")) == ([0], [None])
    assert run.column("eval_loss") == pytest.approx(run.column("eval_old_loss"))
    metrics, errors = errors_of(run, tmp_path, new, unseen_labels="wrong")
    assert (metrics["rows"], metrics["accuracy"], len(errors)) == (3, 0, 3)
    assert math.isnan(metrics["loss"])


def test_sets_of_labels(train, tmp_path):
    known = label_sets(20, seed=2)
    rows = [row | {"labels": row["labels"] + ["eel"] * (n < 4)} for n, row in enumerate(known)]
    data = write_rows(tmp_path / "held.jsonl", rows)
    run = train_task(train, "multi-label", tmp_path, eval_data=data, unseen_labels="wrong")
    metrics, errors = errors_of(run, tmp_path, rows, unseen_labels="wrong")
    assert_logged(run, metrics)
    sets = [row["labels"] for row in rows], predictions(run, rows)
    truth, found = map(MultiLabelBinarizer().fit(sets[0] + sets[1]).transform, sets)
    for kind in ("micro", "macro"):
        assert metrics[f"{kind}_f1"] == pytest.approx(f1_score(truth, found, average=kind))
    assert metrics["loss"] == pytest.approx(isotrain.evaluate(run, known)["loss"], abs=1e-6)
    assert sorted(line_of(error) for error in errors if "eel" in error["missed"]) == [1, 2, 3, 4]


def test_tags(train):
    run, rows = train("token-classification", max_steps=6), make_rows("token-classification", 20, 3)
    for row in rows[::3]:
        row["tags"][:2] = ["B-new", "I-new"]
    metrics = isotrain.evaluate(run, rows, unseen_labels="wrong")
    truth, found = [row["tags"] for row in rows], predictions(run, rows)
    assert metrics["entity_f1"] > 0
    for name in ("f1", "precision", "recall"):
        expected = getattr(seqeval.metrics, f"{name}_score")(truth, found)
        assert metrics[f"entity_{name}"] == pytest.approx(expected)
    assert metrics["accuracy"] == pytest.approx(seqeval.metrics.accuracy_score(truth, found))
    blanked = [row | {"tags": ["" if "new" in t else t for t in row["tags"]]} for row in rows]
    assert metrics["loss"] == pytest.approx(isotrain.evaluate(run, blanked)["loss"], abs=1e-6)


def test_a_new_folder_of_images(train, tmp_path):
    run = train_task(train, "image-classification", tmp_path)
    (tmp_path / "photos" / "red").rename(tmp_path / "photos" / "pink")
    answers = isotrain.predict(run, tmp_path / "photos")
    truth, found = ([row[name] for row in answers] for name in ("label", "prediction"))
    metrics = isotrain.evaluate(run, tmp_path / "photos", unseen_labels="wrong")
    assert (metrics["rows"], metrics["macro_f1"]) == (18, f1_score(truth, found, average="macro"))
