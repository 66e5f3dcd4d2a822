"""--exact: the same bytes on any number of workers, and after a crash."""

import hashlib
import json
import os
import subprocess

import pytest
import torch

import isotrain
from isotrain import InputError, RunError
from isotrain.errors import WorkerLostError
from tests.support.network import loopback_torchrun
from tests.support.runs import Run, assert_same_run, before_the_job, flags, killed_once_at, rewind
from tests.support.tiny import make_rows, write_rows

RECIPE = {"dropout": 0.3, "exact": True, "max_steps": 12, "threads_per_worker": None}
RECIPE |= {"optimizer": "adamw", "learning_rate": 1e-2, "max_grad_norm": 1}


def figures(run):
    return run.model_bytes, *map(run.column, ["loss", "grad_norm", "state_hash"])


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("classification", {}),
        pytest.param("causal-lm", {}, marks=pytest.mark.slow),
        pytest.param("sft", {"lora_rank": 2, "lora_dropout": 0.1}, marks=pytest.mark.slow),
    ],
)
def test_one_to_four_workers_give_the_same_bytes(train, task, changes):
    alone = train(task, **RECIPE, **changes)
    digest = hashlib.sha256(alone.model_bytes).hexdigest()
    assert alone.result.sha256 == alone.record["sha256"] == {"model.safetensors": digest}
    assert alone.record["layouts"][0]["threads_per_worker"] == 1
    for workers in (2, 3, 4):
        assert figures(train(task, **RECIPE, **changes, workers=workers)) == figures(alone)


def test_control_without_it_the_bytes_differ(train):
    one, three = (train("causal-lm", **RECIPE | {"exact": False}, workers=n) for n in (1, 3))
    assert one.model_bytes != three.model_bytes


@pytest.mark.parametrize("task", ["classification", "causal-lm"])
def test_it_trains_the_same_model_as_without(train, task):
    options = {"dropout": 0.3, "max_steps": 20}
    assert_same_run(train(task, **options, exact=True, workers=2), train(task, **options))


@pytest.mark.slow
@pytest.mark.parametrize("task", [pytest.param("classification", marks=pytest.mark.full), "sft"])
def test_a_kill_and_a_resume_on_another_count_change_no_byte(
    train, monkeypatch, tmp_path, capsys, task
):
    options = RECIPE | {"save_steps": 2, "output_dir": tmp_path / "killed"}
    with monkeypatch.context() as patch:
        before_the_job(patch, killed_once_at(8, tmp_path / "marker"))
        with pytest.raises(WorkerLostError):
            train(task, **options, workers=4)
    resumed = train(task, **options, workers=3)
    assert resumed.record["layouts"][1]["first_step"] > 1
    assert figures(resumed) == figures(train(task, **RECIPE))
    assert "can't promise" not in capsys.readouterr().err


def test_a_resume_warns_of_other_threads_hardware_and_versions(train, capsys):
    run = rewind(train("classification", **RECIPE, save_steps=6), 6)
    record = run.record
    record["layouts"][0]["hardware"] = "abacus"
    record["layouts"][0]["versions"]["torch"] = "0.4"
    (run.folder / "run.json").write_text(json.dumps(record))
    train("classification", **RECIPE | {"threads_per_worker": 2}, output_dir=run.folder)
    warning = capsys.readouterr().err
    for cause in ("--threads-per-worker was 1, now 2", "hardware was abacus", "torch was 0.4"):
        assert cause in warning


def test_a_sharded_strategy_is_refused(train):
    with pytest.raises(InputError, match="--exact needs --strategy ddp"):
        train("classification", exact=True, strategy="fsdp")


@pytest.mark.parametrize(("label", "reached"), [(1e7, r"\d"), (3e38, "(inf|nan)")])
def test_a_gradient_that_integers_cannot_hold_is_an_error(train, tmp_path, label, reached):
    rows = make_rows("regression", 7)
    rows[3]["label"] = label
    options = train.options("regression", train_data=write_rows(tmp_path / "r.jsonl", rows))
    with pytest.raises(
        RunError, match=f"reached {reached}.*--exact can only sum finite values up to"
    ):
        isotrain.train(**options, exact=True, workers=2)
    assert not list(options["output_dir"].glob("checkpoints/*"))


def test_this_process_gets_its_kernels_back(train):
    train("classification", exact=True, max_steps=1)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
@pytest.mark.parametrize("task", [pytest.param("classification", marks=pytest.mark.full), "sft"])
def test_torchrun_gives_the_same_bytes(train, tmp_path, task):
    options = train.options(task, **RECIPE)
    command, variables = loopback_torchrun(2, tmp_path)
    command += ["-m", "isotrain", "train", *flags(options)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    alone = train(task, **RECIPE)
    assert figures(Run(options["output_dir"])) == figures(alone)
    assert alone.result.sha256["model.safetensors"] in done.stdout
