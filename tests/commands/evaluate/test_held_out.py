"""Without --data, `evaluate` scores the rows that the run held out, or says why it can't."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import isotrain
from isotrain import InputError, credentials
from tests.commands.evaluate.cases import TASKS, assert_logged, errors_of, line_of, train_task
from tests.support.corpora import random_ids, write_corpus
from tests.support.runs import flags, invoke, rewind
from tests.support.servers import guarded_files
from tests.support.tiny import make_rows, write_rows

QUICK = ("classification", "multi-label", "causal-lm")


@pytest.mark.parametrize(
    "task", [pytest.param(t, marks=() if t in QUICK else pytest.mark.slow) for t in TASKS]
)
def test_a_held_out_fraction_scores_as_in_the_log_with_one_file_on_any_workers(
    train, task, tmp_path
):
    run = train_task(train, task, tmp_path, eval_fraction=0.3, seed=3)
    metrics, errors = errors_of(run, tmp_path, micro_batch_tokens=60, threads_per_worker=1)
    assert_logged(run, metrics)
    again = errors_of(run, tmp_path, micro_batch_tokens=60, threads_per_worker=1, workers=2)
    assert again[1] == errors != []


def test_named_sources_have_their_own_metrics_and_share_the_errors(train, tiny, tmp_path):
    renamed = [{"sentence": r["text"], "label": r["label"]} for r in make_rows("classification", 9)]
    sources = {
        "a": tiny.data("classification", 8, 1),
        "b": write_rows(tmp_path / "b.jsonl", renamed),
    }
    run = train("classification", max_steps=1, eval_data=sources)
    metrics, errors = errors_of(run, tmp_path)
    assert_logged(run, metrics)
    for column, name, rows in [("text", "a", 8), ("sentence", "b", 9)]:
        own = [error for error in errors if error[column] is not None]
        assert all(str(sources[name]) in error["place"] for error in own)
        assert len(own) == round(rows * (1 - metrics[f"{name}_accuracy"])) > 0


def test_a_split_column_read_with_the_runs_own_options(train, tmp_path):
    rows = make_rows("classification", 30)
    lines = [
        f"{r['text']}#{r['label']}#{'test' if n % 4 else 'train'}#é" for n, r in enumerate(rows)
    ]
    (data := tmp_path / "rows.txt").write_text("\n".join(["a#b#split#note", *lines]), "cp850")
    options = {
        "data_format": "csv",
        "delimiter": "#",
        "encoding": "cp850",
        "ignore_columns": "note",
    }
    options |= {"text_column": "a", "label_column": "b", "max_length": 12, "overlong": "drop"}
    run = train("classification", train_data=data, eval_split="test", max_steps=1, **options)
    metrics, errors = errors_of(run, tmp_path)
    assert_logged(run, metrics)
    assert {(error["split"], error["note"]) for error in errors} == {("test", "é")}
    assert all(error["a"] == rows[line_of(error) - 2]["text"] for error in errors)


def test_a_mixture_of_text_and_a_corpus(train, tiny, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model("gpt2"))
    corpus = write_corpus(tmp_path / "corpus", random_ids(300), tokenizer)
    mix = {str(tiny.data("causal-lm")): 1, str(corpus): 2}
    run = train("causal-lm", train_data=None, mix=mix, eval_fraction=0.2, max_steps=2)
    metrics, errors = errors_of(run, tmp_path)
    assert_logged(run, metrics)
    assert {"from token" in error["place"] for error in errors} == {True, False}


def test_a_checkpoint_and_the_model_from_another_directory_without_the_first_model(
    train, tiny, tmp_path, monkeypatch
):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    shutil.copytree(tiny.model("bert"), "base")
    write_rows(Path("a.jsonl"), make_rows("classification", 30))
    write_rows(Path("b.jsonl"), make_rows("classification", 9, seed=1))
    options = {"model": "base", "train_data": [Path("a.jsonl"), Path("b.jsonl")]}
    run = train(
        "classification", max_steps=4, eval_steps=2, save_steps=2, eval_fraction=0.3, **options
    )
    shutil.rmtree("base")
    monkeypatch.chdir(tmp_path)
    assert_logged(run, isotrain.evaluate(run.model), step=4)
    assert_logged(run, isotrain.evaluate(rewind(run, 2).checkpoint(2)), step=2)


def test_a_run_that_stored_no_directory_finds_its_data_above_it(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("rows.jsonl"), make_rows("classification", 30))
    run = train("classification", train_data="rows.jsonl", eval_fraction=0.3, max_steps=1)
    newer = ("start", "reading", "reading_version", "sources")
    record = {name: value for name, value in run.record.items() if name not in newer}
    (run.folder / "run.json").write_text(json.dumps(record))
    monkeypatch.chdir(run.model)
    assert_logged(run, isotrain.evaluate(run))


def test_changed_or_moved_data_is_never_scored_in_silence(train, tmp_path):
    rows = make_rows("classification", 30)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run = train("classification", train_data=data, eval_fraction=0.3, max_steps=1)
    moved = data.rename(tmp_path / "moved.jsonl")
    with pytest.raises(InputError, match=r"(?s)no such file.*original data with --train-data"):
        isotrain.evaluate(run)
    write_rows(data, rows[::-1])
    with pytest.raises(InputError, match=r"(?s)has changed since the run.*rows\.jsonl"):
        isotrain.evaluate(run)
    assert_logged(run, isotrain.evaluate(run, train_data=moved))


def test_a_credential_must_be_given_again_and_is_not_written(train, tmp_path):
    write_rows(tmp_path / "rows.jsonl", make_rows("classification", 30))
    with guarded_files(tmp_path, ["open-sesame"]) as address:
        url = f"http://{address}/rows.jsonl?token=open-sesame"
        run = train("classification", train_data=url, eval_fraction=0.3, max_steps=1)
        credentials._withheld.clear()  # As in a later process.
        with pytest.raises(
            isotrain.IsotrainError, match=r"doesn't store the credentials.*--train-data"
        ):
            isotrain.evaluate(run)
        metrics, errors = errors_of(run, tmp_path, train_data=url)
    assert_logged(run, metrics)
    assert "token=***" in errors[0]["place"]
    for path in (run.folder / "report.html", run.folder / "errors.json", tmp_path / "errors.jsonl"):
        assert "open-sesame" not in path.read_text("utf-8")


def test_rows_from_python_must_be_given_again(train):
    rows = make_rows("classification", 30)
    run = train("classification", train_data=rows, eval_fraction=0.3, max_steps=1)
    with pytest.raises(InputError, match="a list from Python, which it doesn't store"):
        isotrain.evaluate(run)
    assert_logged(run, isotrain.evaluate(run, train_data=rows))


def test_training_ends_with_the_command_only_if_rows_were_held_out(train, tiny):
    for fraction in (0.3, None):
        options = train.options("classification", max_steps=1, eval_fraction=fraction)
        command = f"isotrain evaluate {options['output_dir']} --errors errors.csv"
        assert (command in invoke("train", *flags(options)).stdout) == bool(fraction)
    with pytest.raises(InputError, match="held no rows out of training"):
        isotrain.evaluate(options["output_dir"])
    with pytest.raises(InputError, match=r"--data is required: .* is not a run"):
        isotrain.evaluate(tiny.model("bert"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 9}, "drop --max-length, or name the rows with --data"),
        ({"split": "test"}, "drop --split"),
        ({"data": "a.csv", "train_data": "b.csv"}, "--train-data finds the run's held-out rows"),
        ({"temperature": 1}, "add --generate"),
    ],
)
def test_options_that_would_have_no_effect_or_change_the_rows_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        isotrain.evaluate("run", **options)
