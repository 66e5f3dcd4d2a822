"""Stops, crashes and --exact on the device, with dropout on."""

import os
import signal
import subprocess

import pytest

import isotrain
from isotrain import StoppedError
from tests.support.network import loopback_torchrun
from tests.support.runs import (
    Run,
    assert_same_run,
    before_the_job,
    flags,
    interrupted_at,
    killed_once_at,
    rewind,
)

pytestmark = pytest.mark.slow

EXACT = {"exact": True, "optimizer": "adamw", "learning_rate": 1e-3, "max_grad_norm": 1}


def figures(run):
    return run.model_bytes, *map(run.column, ["loss", "grad_norm", "state_hash"])


@pytest.mark.parametrize("changes", [{}, {"save_steps": 1}, {"strategy": "fsdp"}])
def test_a_signal_stops_a_run_and_it_resumes_to_the_same_model(train, large, monkeypatch, changes):
    options = train.options("sft", **large("sft"), **changes)
    with monkeypatch.context() as patch:
        before_the_job(patch, interrupted_at(3, lambda _: signal.raise_signal(signal.SIGTERM)))
        with pytest.raises(StoppedError, match=r"Stopped after step [45], which is saved"):
            isotrain.train(**options)
    assert_same_run(train("sft", **options), train("sft", **large("sft")))


def test_a_killed_worker_restarts_and_gives_the_same_model(train, large, monkeypatch, tmp_path):
    options = large("classification")
    expected = train("classification", **options)
    before_the_job(monkeypatch, killed_once_at(6, tmp_path / "killed"))
    run = train("classification", **options, save_steps=2, max_failures=1)
    assert run.record["layouts"][1]["first_step"] > 1
    assert_same_run(run, expected)


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("classification", {"precision": "bf16"}),
        ("causal-lm", {"precision": "fp32"}),
        ("sft", {"precision": "bf16"}),
        ("sft", {"lora_rank": 2, "lora_dropout": 0.1}),
    ],
)
def test_exact_gives_the_same_bytes_again_after_a_resume_and_on_other_layouts(
    train, large, task, changes
):
    options = large(task) | EXACT | changes | {"save_steps": 4}
    run = train(task, **options)
    expected = figures(run)
    assert figures(train(task, **options)) == expected
    assert figures(train(task, **options, output_dir=rewind(run, 4).folder)) == expected
    assert figures(train(task, **options, workers=2)) == expected
    sharded = {"workers": 3, "strategy": "fsdp", "output_dir": rewind(run, 4).folder}
    assert figures(train(task, **options, **sharded)) == expected


def test_a_run_moves_between_the_device_and_the_cpu(train):
    options = {"optimizer": "adamw", "learning_rate": 1e-3, "max_steps": 6, "save_steps": 2}
    options |= {"keep_checkpoints": 3}
    run = train("sft", **options)
    train("sft", **options, output_dir=rewind(run, 2).folder, device="cpu")
    train("sft", **options, output_dir=rewind(run, 4).folder)
    assert [layout["first_step"] for layout in run.record["layouts"]] == [1, 3, 5]
    assert_same_run(run, train("sft", **options), weights_within=1e-4)


def test_torchrun_gives_the_same_bytes(train, large, tmp_path):
    recipe = large("sft") | EXACT | {"precision": "bf16"}
    options = train.options("sft", **recipe)
    command, variables = loopback_torchrun(1, tmp_path)
    command += ["-m", "isotrain", "train", *flags(options)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert figures(Run(options["output_dir"])) == figures(train("sft", **recipe))
