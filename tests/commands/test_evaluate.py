"""Metrics agree with the field's libraries, and count each row once on any layout."""

import math
import random

import pytest
import seqeval.metrics
import sklearn.metrics
import torch
from scipy import stats

import isotrain
from isotrain.workloads.text.tasks.entities import TagScheme
from tests.support import reference
from tests.support.tiny import make_rows, write_rows


def predictions(run, rows):
    return [row["prediction"] for row in isotrain.predict(run, rows)]


@pytest.mark.slow
@pytest.mark.parametrize("task", reference.AUTO_CLASSES)
def test_the_loss_is_the_models_own_on_any_workers_and_batch_size(train, tiny, task):
    run, data = train(task, max_steps=2), tiny.data(task, 7, seed=2)
    model, tokenizer = reference.load(task, run.model)
    rows = reference.examples(task, reference.read_rows(data), tokenizer, model.config, block=11)
    with torch.no_grad():
        expected = model(**reference.collate(rows)).loss.item()
    for workers, tokens in [(1, 1000), (2, 1), (3, 30)]:
        scored = isotrain.evaluate(run, data, workers=workers, micro_batch_tokens=tokens)
        assert (scored["rows"], scored["loss"]) == (7, pytest.approx(expected, abs=1e-5))
    assert scored.get("perplexity", math.exp(expected)) == pytest.approx(math.exp(expected), 1e-4)


@pytest.mark.slow
def test_three_right_out_of_five_is_0_6_on_any_workers(train, tmp_path):
    run = train("classification", max_steps=2)
    rows = make_rows("classification", 5)
    for number, (row, predicted) in enumerate(zip(rows, predictions(run, rows), strict=True)):
        row["label"] = predicted if number < 3 else "low" if predicted == "top" else "top"
    for workers in (1, 2, 3):
        scored = isotrain.evaluate(run, write_rows(tmp_path / "five.jsonl", rows), workers=workers)
        assert (scored["rows"], scored["accuracy"]) == (5, 0.6)


def test_class_metrics_agree_with_scikit_learn_over_several_windows(train):
    run = train("classification", optimizer="adamw", learning_rate=0.01, epochs=6)
    rows = [r for n, r in enumerate(make_rows("classification", 2600, 3)) if n % 3 or n < 1500]
    truth, predicted = [row["label"] for row in rows], predictions(run, rows)
    scored = isotrain.evaluate(run, rows, workers=2)
    assert 0.4 < scored["accuracy"] < 1
    assert scored["rows"] == len(rows) > 2048
    assert scored["accuracy"] == sklearn.metrics.accuracy_score(truth, predicted)
    assert scored["macro_f1"] == sklearn.metrics.f1_score(truth, predicted, average="macro")
    assert scored["majority_accuracy"] == truth.count("mid") / len(rows)


def test_regression_metrics_agree_with_scipy(train):
    run, rows = train("regression", epochs=2), make_rows("regression", 30, seed=3)
    truth, predicted = [row["label"] for row in rows], predictions(run, rows)
    scored = isotrain.evaluate(run, rows, workers=2)
    rmse = sklearn.metrics.root_mean_squared_error(truth, predicted)
    assert scored["rmse"] == pytest.approx(rmse, abs=1e-5)
    assert scored["pearson"] == pytest.approx(stats.pearsonr(truth, predicted)[0], abs=1e-5)
    assert scored["spearman"] == pytest.approx(stats.spearmanr(truth, predicted)[0], abs=1e-5)
    assert math.isnan(isotrain.evaluate(run, rows[:1])["pearson"])


def test_entity_metrics_agree_with_seqeval(train):
    run, rows = train("token-classification", epochs=3), make_rows("token-classification", 30, 3)
    truth, predicted = [row["tags"] for row in rows], predictions(run, rows)
    scored = isotrain.evaluate(run, rows, workers=2)
    assert 0 < scored["entity_f1"] < 1
    for name in ("f1", "precision", "recall"):
        expected = getattr(seqeval.metrics, f"{name}_score")(truth, predicted)
        assert scored[f"entity_{name}"] == pytest.approx(expected)


def test_entities_are_seqevals_for_any_sequence_of_tags():
    generator = random.Random(0)
    tags = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("a", "creative-work"))]
    for _ in range(500):
        sentence = generator.choices(tags, k=generator.randint(1, 8))
        expected = seqeval.metrics.sequence_labeling.get_entities(sentence)
        found = TagScheme(tags).entities(sentence)
        assert [(e.type, e.start, e.stop - 1) for e in found] == expected
