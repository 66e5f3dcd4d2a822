"""--exact: the same bytes on any number of workers, and after a crash."""

import hashlib
import json
import os
import subprocess
from unittest import mock

import pytest
import torch

import isotrain
from isotrain import InputError, RunError
from isotrain.engine.step import Stepper
from isotrain.errors import WorkerLostError
from tests.strategies.test_state_hash import reference_hash
from tests.support.network import loopback_torchrun
from tests.support.runs import Run, assert_same_run, before_the_job, flags, killed_once_at, rewind
from tests.support.tiny import make_rows, write_rows

RECIPE = {"dropout": 0.3, "exact": True, "max_steps": 12, "threads_per_worker": None}
RECIPE |= {"optimizer": "adamw", "learning_rate": 1e-2, "max_grad_norm": 1, "min_micro_batches": 5}
BF16 = {"precision": "bf16", "gradient_checkpointing": True}


def figures(run):
    return run.model_bytes, *map(run.column, ["loss", "grad_norm", "state_hash"])


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("classification", {}),
        pytest.param("causal-lm", {}, marks=pytest.mark.slow),
        pytest.param("sft", {"lora_rank": 2, "lora_dropout": 0.1}, marks=pytest.mark.slow),
        pytest.param("sft", BF16, marks=pytest.mark.slow),
        pytest.param("classification", BF16, marks=pytest.mark.full),
        pytest.param("causal-lm", BF16, marks=pytest.mark.full),
        pytest.param("sft", BF16 | {"lora_rank": 2, "quantize": "nf4"}, marks=pytest.mark.full),
        pytest.param("token-classification", {"global_batch_size": 2}, marks=pytest.mark.full),
    ],
)
def test_one_to_four_workers_and_both_strategies_give_the_same_bytes(train, task, changes):
    alone = train(task, **RECIPE, **changes)
    digest = hashlib.sha256(alone.model_bytes).hexdigest()
    assert alone.result.sha256 == alone.record["sha256"] == {"model.safetensors": digest}
    assert alone.record["layouts"][0]["threads_per_worker"] == 1
    for workers, strategy in [(2, "ddp"), (3, "ddp"), (4, "ddp"), (1, "fsdp"), (3, "fsdp")]:
        run = train(task, **RECIPE, **changes, workers=workers, strategy=strategy)
        assert figures(run) == figures(alone)


def test_the_logged_hash_is_that_of_the_checkpoints_weights(train):
    run = train("causal-lm", **RECIPE | {"max_steps": 4}, save_steps=2, workers=2, strategy="fsdp")
    for step in (2, 4):
        tensors = run.state(step)[0].items()
        weights = {name: values.numpy() for (name, part), values in tensors if part == "weight"}
        assert run.column("state_hash")[step - 1] == reference_hash(weights)
    assert not train("causal-lm", max_steps=1).column("state_hash")


def test_a_replica_that_drifts_ends_the_run_before_it_is_saved(train, monkeypatch):
    def flip_a_bit(worker):
        def take(self, step, *rest, real=Stepper.take):
            if (step, worker.rank) == (3, 1):
                table = self.strategy.objective.model.get_input_embeddings().weight
                table.data.view(torch.int32)[-1, 0] ^= 1 << 12
            return real(self, step, *rest)

        return mock.patch.object(Stepper, "take", take)

    before_the_job(monkeypatch, flip_a_bit)
    options = train.options("classification", **RECIPE, save_steps=1, workers=3)
    with pytest.raises(RunError, match="After step 3, worker 1 holds other weights than worker 0"):
        isotrain.train(**options)
    assert max(Run(options["output_dir"]).saved_steps) <= 2


def test_control_without_it_the_bytes_differ(train):
    one, three = (train("causal-lm", **RECIPE | {"exact": False}, workers=n) for n in (1, 3))
    assert one.model_bytes != three.model_bytes


@pytest.mark.parametrize("task", ["classification", "causal-lm"])
def test_it_trains_the_same_model_as_without(train, task):
    options = {"dropout": 0.3, "max_steps": 20}
    assert_same_run(train(task, **options, exact=True, workers=2), train(task, **options))


@pytest.mark.slow
@pytest.mark.parametrize("task", [pytest.param("classification", marks=pytest.mark.full), "sft"])
def test_a_kill_and_a_resume_on_another_layout_change_no_byte(
    train, monkeypatch, tmp_path, capsys, task
):
    options = RECIPE | {"save_steps": 2, "output_dir": tmp_path / "killed"}
    with monkeypatch.context() as patch:
        before_the_job(patch, killed_once_at(8, tmp_path / "marker"))
        with pytest.raises(WorkerLostError):
            train(task, **options, workers=4)
    resumed = train(task, **options, workers=3, strategy="fsdp")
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


def test_a_run_from_before_the_ordered_sum_resumes_with_a_notice(train, capsys):
    options = RECIPE | {"micro_batch_tokens": None, "min_micro_batches": None}
    run = rewind(train("classification", **options, save_steps=6), 6)
    record = run.record
    record["recipe"] |= {"numerics_version": 3, "micro_batch_tokens": 640, "min_micro_batches": 4}
    (run.folder / "run.json").write_text(json.dumps(record))
    train("classification", **options, output_dir=run.folder)
    assert "was 3, now 4. The rows and dropout's masks are the same" in capsys.readouterr().err
    assert run.record["layouts"][1]["first_step"] == 7
    assert [run.record["recipe"][n] for n in ("micro_batch_tokens", "min_micro_batches")] == [
        640,
        4,
    ]


def test_workers_that_a_small_step_leaves_idle_are_mentioned(train, capsys):
    options = RECIPE | {"micro_batch_tokens": None, "min_micro_batches": None, "max_steps": 3}
    run = train("classification", **options, workers=3, strategy="fsdp")
    assert "1 of 3 workers will idle. Raise --min-micro-batches to 3" in capsys.readouterr().err
    assert figures(run) == figures(train("classification", **options))


def test_zero_is_refused(train):
    with pytest.raises(InputError, match="--exact needs --strategy ddp or fsdp"):
        train("classification", exact=True, strategy="zero2")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_gradient_that_is_not_finite_ends_the_run(train, tmp_path, strategy):
    rows = make_rows("regression", 7)
    rows[3]["label"] = 3e38
    options = train.options("regression", train_data=write_rows(tmp_path / "r.jsonl", rows))
    with pytest.raises(RunError, match="diverged at step 1"):
        isotrain.train(**options, exact=True, workers=2, strategy=strategy)
    assert not list(options["output_dir"].glob("checkpoints/*"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_this_process_gets_its_kernels_back(train, strategy):
    train("classification", exact=True, max_steps=1, strategy=strategy)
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
