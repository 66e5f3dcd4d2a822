import json
from unittest import mock

from isotrain import InputError
from isotrain.commands import train as train_command
from isotrain.engine import step
from tests.support.runs import before_the_job, flags, invoke


def test_a_recipe_is_tried_on_other_layouts_and_through_an_interruption(train, tmp_path):
    done = invoke("verify", *flags(train.options("classification", 0.3, eval_fraction=0.2)))
    assert done.exit_code == 0, done.output
    table = done.stdout.splitlines()[3:6]
    assert [line.split("  ")[0] for line in table] == [
        "2 workers, ddp",
        "2 workers, fsdp, passes of 31 tokens",
        "interrupted, then 2 workers, ddp",
    ]
    assert all(line.endswith("equal within rounding") for line in table)
    assert "Trying 2 workers, ddp, from step 6." in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_with_exact_every_layout_must_give_the_same_bytes(train):
    options = train.options("sft", 0.3, exact=True, workers=2, output_dir=None, steps=5)
    found = json.loads(invoke("verify", *flags(options), "--json").stdout)
    assert found["passed"]
    assert [trial["comparison"]["verdict"] for trial in found["trials"]] == ["identical"] * 3
    assert found["trials"][1]["layout"] == "2 workers, fsdp"


def test_control_dropout_that_depends_on_the_worker_fails(train, monkeypatch):
    def seed_by_rank(worker):
        return mock.patch.object(step, "derive", lambda *key: len(key) + worker.rank)

    before_the_job(monkeypatch, seed_by_rank)
    done = invoke("verify", *flags(train.options("classification", 0.3)))
    assert done.exit_code == 1
    assert "2 workers, ddp: at step 1, the loss is" in done.stdout
    assert "interrupted, then 2 workers, ddp: at step 6" in done.stdout


def test_a_mistake_in_the_recipe_is_bad_input(train):
    done = invoke("verify", *flags(train.options("classification", label_column="lable")))
    assert (done.exit_code, done.stdout) == (2, "")


def test_a_layout_that_the_hardware_cannot_hold_is_not_tried(train, monkeypatch):
    def train_unless_sharded(options, *rest, real=train_command.train):
        if options.strategy == "fsdp":
            raise InputError("Not enough GPUs")
        return real(options, *rest)

    monkeypatch.setattr(train_command, "train", train_unless_sharded)
    done = invoke("verify", *flags(train.options("sft", exact=True, workers=2, steps=4)))
    assert done.exit_code == 0, done.output
    assert "2 workers, fsdp: Not enough GPUs" in done.stdout
    assert "Every layout that was tried gave the same bytes" in done.stdout
