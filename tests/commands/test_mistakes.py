"""A mistake gets one clear message before any worker starts, and leaves nothing behind."""

import re
import shutil
from unittest import mock

import pytest
import torch

import isotrain
from isotrain import InputError, RunError
from isotrain.data.cache import TokenCache
from isotrain.workers.in_process import InProcessLauncher
from tests.support.runs import before_the_job
from tests.support.tiny import make_rows, write_rows


@pytest.fixture
def refused(train, monkeypatch):
    monkeypatch.setattr(InProcessLauncher, "run", lambda *_: pytest.fail("a worker started"))

    def check(message, kind="classification", **changes):
        options = train.options(kind, **changes)
        with pytest.raises(InputError, match=message):
            isotrain.train(**options)
        assert "output_dir" in changes or not options["output_dir"].exists()

    return check


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_data": "missing.csv"}, "missing.csv: no such file"),
        ({"label_column": "lable"}, "no column 'lable'.*Did you mean 'label'"),
        ({"model": "./nowhere"}, "--model ./nowhere is not a folder"),
        ({"model": "no-such/model"}, "--model no-such/model is not a folder, and can't be fetched"),
        ({"epoch": 3}, "Unknown option 'epoch'. Did you mean 'epochs'"),
        ({"strategy": "zero4"}, "--strategy can't be 'zero4'.*zero3"),
        ({"global_batch_size": 0}, "--global-batch-size can't be 0"),
        ({"learning_rate": "nan"}, "--learning-rate can't be 'nan'"),
        ({"output_dir": None}, "--output-dir is required"),
        ({"max_length": 65}, "--max-length is 65, and .* takes 64"),
        ({"max_length": 2}, "no room for text"),
        ({"max_length": 9, "overlong": "error"}, r"line \d+: the row has \d+ tokens"),
        ({"task": "causal-lm"}, "a bert model, which can't do causal-lm"),
        ({"kind": "sft", "task": "sft", "class_weights": "balanced"}, "is for classification"),
        ({"eval_fraction": 0.001}, "Nothing in the held-out part"),
        ({"eval_fraction": 0.2, "best_metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"early_stopping": 2}, "add --eval-data or --eval-fraction"),
        ({"freeze": "embedings"}, "matches no weight.*Did you mean 'embeddings'"),
        ({"freeze": "*"}, "nothing to train"),
        ({"lora_rank": 2, "lora_targets": "q_proj"}, "matches no linear layer.*query"),
        ({"lora_alpha": 2}, "add --lora-rank"),
        ({"chat_template": "{{ messages }}"}, "--chat-template is for sft"),
        ({"device": "cuda", "workers": 999}, "999"),
        ({"workers": "2:4"}, "needs Ray"),
    ],
)
def test_a_bad_option_is_named(refused, changes, message):
    refused(message, **changes)


def test_a_folder_that_holds_something_else_is_left_alone(refused, tmp_path):
    (tmp_path / "thesis.tex").write_text("four years")
    refused("not an isotrain run, and holds 'thesis.tex'", output_dir=tmp_path)
    refused("is a file", output_dir=tmp_path / "thesis.tex")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    (tmp_path / "run.json").write_text("[1]")
    refused("was not written by isotrain", output_dir=tmp_path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("text,label\n", "has no rows"),
        ("text,label\nw1 w2,a\nw2 w3,a\n", "only the label 'a'"),
        ("text,label\nw1 w2,\nw2 w3,\n", "2 rows skipped for having no label"),
        ("text,note\nw1 w2,w3 w4\nw2 w3,w4 w5\n", "Can't tell the task.*--task"),
        ("text,lang,mood\nw1 w2,en,up\nw2 w3,fr,down\n", "Can't tell the task.*--label-column"),
    ],
)
def test_data_that_cannot_be_learnt_from_is_refused(refused, tmp_path, rows, message):
    (tmp_path / "rows.csv").write_text(rows)
    refused(message, train_data=tmp_path / "rows.csv")


def test_an_evaluation_label_that_training_never_saw_is_placed(refused, tmp_path):
    rows = [*make_rows("classification", 2), {"text": "w1", "label": "lov"}]
    data = write_rows(tmp_path / "dev.jsonl", rows)
    refused(r"dev.jsonl, line 3: the label 'lov'.*Did you mean 'low'", eval_data=data)


def test_a_model_folder_that_lacks_a_part_says_which(refused, tiny, tmp_path):
    model = shutil.copytree(tiny.model("bert"), tmp_path / "model")
    for file in model.glob("tokenizer*"):
        file.unlink()
    refused("has no tokenizer files.*--tokenizer", model=model)
    refused("The tokenizer has .* tokens", model=model, tokenizer=tiny.model("gpt2"))
    (model / "model.safetensors").unlink()
    refused("has no weights.*--from-scratch", model=model)


def test_a_length_limit_that_cuts_off_every_answer_is_named(refused):
    refused("Nothing in .* no answer within --max-length 6", "sft", max_length=6)


def test_a_model_without_a_trained_head_is_not_scored(tiny):
    model, data = tiny.model("bert"), tiny.data("classification")
    with pytest.raises(InputError, match="is not trained for a task"):
        isotrain.evaluate(model, data)
    with pytest.raises(InputError, match=r"has no classifier\.bias"):
        isotrain.predict(model, data, task="classification")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_workers_exception_ends_the_run_with_its_traceback(train, monkeypatch, workers):
    def row_7_is_bad(worker):

        def read_rows(self, rows, real=TokenCache.read):
            if 7 in rows:
                raise IndexError("row 7 is bad")
            return real(self, rows)

        return mock.patch.object(TokenCache, "read", read_rows)

    before_the_job(monkeypatch, row_7_is_bad)
    with pytest.raises(RunError) as raised:
        train("classification", workers=workers, epochs=1, max_failures=3 * (workers - 1))
    assert re.search(r"(?s)Traceback.*in read_rows.*IndexError: row 7 is bad$", str(raised.value))


def test_running_out_of_memory_names_the_settings_that_help(train, monkeypatch):

    monkeypatch.setattr(
        "isotrain.workloads.text.tasks.base.pad", lambda *_: torch.empty(2**60, dtype=torch.int8)
    )
    with pytest.raises(RunError, match=r"out of memory.*--micro-batch-tokens.*--strategy fsdp"):
        train("classification")
