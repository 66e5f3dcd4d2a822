"""--errors lists what `predict` and stock transformers get wrong, worst first."""

import csv
import math
import os

import openpyxl
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import isotrain
from isotrain import InputError, RunError
from isotrain.runs.storage import Folder
from tests.commands.evaluate.cases import errors_of, label_sets, line_of, pairs, train_task
from tests.runs.test_report import HOSTILE, Page
from tests.support import reference
from tests.support.runs import Trainer, invoke
from tests.support.tiny import make_rows, write_rows


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    train = Trainer(tiny, tmp_path_factory.mktemp("classifier"))
    return train("classification", max_steps=2, eval_data=tiny.data("classification", 12, 1))


def is_falling(values):
    return values == sorted(values, reverse=True)


def test_classes_by_loss_with_skipped_rows_and_a_column_of_the_same_name(classifier, tmp_path):
    rows = [row | {"loss": n} for n, row in enumerate(make_rows("classification", 1100, seed=2))]
    for row in rows[3::7]:
        row["label"] = None
    metrics, errors = errors_of(classifier, tmp_path, rows)
    answers = isotrain.predict(classifier, rows, top_k=3)
    wrong = [row for row in answers if row["label"] not in (None, row["prediction"])]
    assert sorted(error["loss"] for error in errors) == [row["loss"] for row in wrong]
    assert len(errors) == round(metrics["rows"] * (1 - metrics["accuracy"]))
    assert list(errors[0]) == ["text", "label", "loss", "place", "prediction", "score", "loss_2"]
    assert is_falling([error["loss_2"] for error in errors])
    for error in errors:
        answer = answers[line_of(error) - 1]
        right = answer["top_scores"][answer["top_labels"].index(answer["label"])]
        assert error["loss_2"] == pytest.approx(-math.log(right), abs=1e-4)
        assert error["score"] == pytest.approx(answer["score"], abs=1e-5)
        assert all(error[name] == answer[name] for name in ("text", "loss", "prediction"))


def test_every_format_has_the_same_rows_and_keeps_text_as_text(classifier, tmp_path):
    rows = [row | {"note": "=1+1"} for row in make_rows("classification", 12, seed=2)]
    _, errors = errors_of(classifier, tmp_path, rows)
    for name in ("e.csv", "e.parquet", "e.xlsx"):
        isotrain.evaluate(classifier, tmp_path / "given.jsonl", errors=tmp_path / name)
    as_text = [[*errors[0]], *([*map(str, error.values())] for error in errors)]
    assert pq.read_table(tmp_path / "e.parquet").to_pylist() == errors
    assert [*csv.reader((tmp_path / "e.csv").read_text().splitlines())] == as_text
    sheet = [*openpyxl.load_workbook(tmp_path / "e.xlsx").active.rows]
    assert [[cell.value for cell in row] for row in sheet] == as_text
    assert {cell.data_type for row in sheet for cell in row} == {"s"}


def test_no_errors_give_a_file_with_only_its_header(classifier, tmp_path, capsys):
    answers = isotrain.predict(classifier, ["w1 w2", "w3"])
    rows = [{"text": row["text"], "label": row["prediction"]} for row in answers]
    assert isotrain.evaluate(classifier, rows, errors=tmp_path / "e.csv")["accuracy"] == 1
    assert (tmp_path / "e.csv").read_text() == "text,label,place,prediction,score,loss\n"
    assert capsys.readouterr().err.endswith(f"Wrote 0 errors in 2 rows to {tmp_path}/e.csv.\n")


def test_the_file_never_replaces_or_joins_the_data(classifier, tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", make_rows("classification", 6))
    (tmp_path / "soft.jsonl").symlink_to(data)
    os.link(data, tmp_path / "hard.jsonl")
    for given, errors in [
        *((data, tmp_path / name) for name in ("rows.jsonl", "soft.jsonl", "hard.jsonl")),
        *((each, tmp_path / "new.jsonl") for each in (tmp_path, f"{tmp_path}/*.jsonl")),
        ([data], data),
        (data, tiny.data("classification")),
        (None, tiny.data("classification", 12, 1)),
        (None, classifier.folder / "metrics.jsonl"),
    ]:
        with pytest.raises(InputError, match="Name another file, outside the data"):
            isotrain.evaluate(classifier, given, errors=errors)
    isotrain.evaluate(classifier, f"{tmp_path}/r*.jsonl", errors=tmp_path / "new.jsonl")


def test_the_report_shows_the_first_rows_as_text(classifier, tmp_path):
    texts = (f"{HOSTILE} {row['text']} {'w1 ' * 200}" for row in make_rows("classification", 60))
    rows = [{"text": text, "label": "low" if n % 2 else "top"} for n, text in enumerate(texts)]
    _, errors = errors_of(classifier, tmp_path, rows)
    assert invoke("report", classifier.folder, "--output", tmp_path / "again.html").exit_code == 0
    for page in map(Page, [classifier.folder / "report.html", tmp_path / "again.html"]):
        assert [text for text in page.texts if ", line " in text] == [
            error["place"] for error in errors[:20]
        ]
        assert errors[0]["text"][:299] + "…" in page.texts
        assert "script" not in page.tags
        assert f"{len(errors)} errors in 60 rows" in " ".join(page.texts)
        assert {"Errors:", f"{classifier.folder.name} at step 2"} <= set(page.texts)
    errors_of(classifier.checkpoint(2), tmp_path)
    assert "(the run's held-out rows)" in " ".join(Page(classifier.folder / "report.html").texts)


def test_a_run_that_cant_be_written_to_still_gives_the_file(
    classifier, tmp_path, monkeypatch, capsys
):
    def write(folder, *_):  # Permissions don't stop root.
        raise RunError(f"Can't write to {folder}: Read-only file system.")

    monkeypatch.setattr(Folder, "write", write)
    assert errors_of(classifier, tmp_path)[1]
    assert "were not added to the run's report" in capsys.readouterr().err


def test_regression_by_the_size_of_the_error(train, tmp_path):
    run, rows = train("regression", max_steps=2), make_rows("regression", 12, seed=2)
    metrics, errors = errors_of(run, tmp_path, rows)
    misses = [row["prediction"] - row["label"] for row in isotrain.predict(run, rows)]
    assert [e["error"] for e in errors] == pytest.approx(sorted(misses, key=abs)[::-1], abs=1e-5)
    assert sum(error["loss"] for error in errors) / 12 == pytest.approx(metrics["rmse"] ** 2, 1e-5)


def test_tags_of_split_sentences_with_untagged_words(train, tmp_path):
    run = train("token-classification", max_steps=2, max_length=8)
    rows = make_rows("token-classification", 20, seed=2)
    rows[0]["tags"], rows[5]["tags"][0] = [""] * len(rows[0]["tags"]), ""
    metrics, errors = errors_of(run, tmp_path, rows)
    expected = {}
    for line, row in enumerate(isotrain.predict(run, rows), 1):
        words = zip(row["tokens"], row["tags"], row["prediction"], strict=True)
        if wrong := [{"word": w, "tag": t, "prediction": p} for w, t, p in words if t and t != p]:
            expected[line] = wrong
    assert {line_of(error): error["wrong_words"] for error in errors} == expected
    counts, words = (
        [len(e["wrong_words"]) for e in errors],
        sum(bool(t) for r in rows for t in r["tags"]),
    )
    assert is_falling(counts)
    assert sum(counts) == round(words * (1 - metrics["accuracy"]))


def test_sets_of_labels_in_columns_of_flags(train, tmp_path):
    run, sets = train_task(train, "multi-label", tmp_path), label_sets(30, seed=2)
    names = ["ant", "bee", "cat", "dog"]
    rows = [{"text": row["text"]} | {n: int(n in row["labels"]) for n in names} for row in sets]
    metrics, errors = errors_of(run, tmp_path, rows)
    answers = [(set(r["labels"]), set(r["prediction"])) for r in isotrain.predict(run, sets)]
    expected = {n: (t - p, p - t) for n, (t, p) in enumerate(answers, 1) if t != p}
    assert {line_of(e): (set(e["missed"]), set(e["extra"])) for e in errors} == expected
    assert list(errors[0])[:6] == ["text", *names, "place"]
    slips, hits = (
        [len(e["missed"] + e["extra"]) for e in errors],
        sum(len(t & p) for t, p in answers),
    )
    assert is_falling(slips)
    assert metrics["micro_f1"] == pytest.approx(2 * hits / (2 * hits + sum(slips)))


def test_queries_with_the_passage_that_beat_their_own(train, tmp_path):
    run, rows = train("embedding", max_steps=1), make_rows("embedding", 14, seed=2)
    rows = [row | {"negative": [f"W{n} w7 w7"] * (n % 2)} for n, row in enumerate(rows)]
    rows.append(rows[3] | {"positive": "w9 w9"})
    metrics, errors = errors_of(run, tmp_path, rows)
    queries = [*dict.fromkeys(row["query"] for row in rows)]
    passages = [*dict.fromkeys(p for row in rows for p in [row["positive"], *row["negative"]])]
    asked, found = (
        torch.tensor([row["embedding"] for row in isotrain.predict(run, texts)])
        for texts in (queries, passages)
    )
    nearest = {q: passages[n] for q, n in zip(queries, (asked @ found.T).argmax(1), strict=True)}
    own = {(row["query"], row["positive"]) for row in rows}
    assert {e["query"]: e["prediction"] for e in errors} == dict(nearest.items() - own)
    assert len(errors) == round(len(queries) * (1 - metrics["recall_at_1"]))
    assert is_falling([error["rank"] for error in errors])


def test_pairs_whose_rejected_answer_has_the_higher_reward(train, tmp_path):
    run, rows = train_task(train, "dpo", tmp_path), pairs(8, seed=2)
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    metrics, errors = errors_of(run, tmp_path, rows + swapped)
    assert metrics["reward_accuracy"] == 0.5
    assert sorted((line_of(error) - 1) % 8 for error in errors) == [*range(8)]
    margins = [error["rejected_reward"] - error["chosen_reward"] for error in errors]
    assert is_falling(margins)
    assert [e["loss"] for e in errors] == pytest.approx(
        [math.log1p(math.exp(m)) for m in margins], abs=1e-5
    )


@pytest.mark.parametrize("task", ["sft", "causal-lm"])
def test_language_models_by_stock_transformers_loss_for_each_row_or_block(train, task, tmp_path):
    run, rows = train(task, max_steps=1), make_rows(task, 9, seed=2)
    _, errors = errors_of(run, tmp_path, rows)
    model, tokenizer = reference.load(task, run.model)
    examples = reference.examples(task, rows, tokenizer, model.config, block=11)
    with torch.no_grad():
        losses = [model(**reference.collate([example])).loss.item() for example in examples]
    order = sorted(range(len(losses)), key=losses.__getitem__, reverse=True)
    assert [error["loss"] for error in errors] == pytest.approx(
        [losses[n] for n in order], abs=1e-4
    )
    if task == "sft":
        assert [error["prompt"] for error in errors] == [rows[n]["prompt"] for n in order]
    else:
        assert [e["text"] for e in errors] == [
            tokenizer.decode(examples[n]["input_ids"]) for n in order
        ]
        assert line_of(errors[order.index(0)]) == 1


def test_images_by_their_paths_past_an_unreadable_one(train, tmp_path):
    run = train_task(train, "image-classification", tmp_path)
    (tmp_path / "photos" / "blue" / "0.png").write_bytes(b"not an image")
    metrics, errors = errors_of(run, tmp_path, tmp_path / "photos")
    answers = isotrain.predict(run, tmp_path / "photos", top_k=2)
    wrong = {
        str(r["image"]): r["prediction"]
        for r in answers
        if r["prediction"] not in (None, r["label"])
    }
    assert {error["image"]: error["prediction"] for error in errors} == wrong
    assert len(wrong) == round(17 * (1 - metrics["accuracy"])) > 0
    stock = transformers.pipeline("image-classification", str(run.model), device="cpu")
    assert answers[0]["top_labels"] is None
    assert answers[1]["top_labels"] == [
        x["label"] for x in stock(str(answers[1]["image"]), top_k=2)
    ]
