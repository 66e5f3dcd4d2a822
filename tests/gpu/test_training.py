"""The built-in tasks train on the device as plain PyTorch does on the CPU."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import isotrain
from isotrain import RunError
from isotrain.workers import group, process
from tests.commands.test_more_tasks import recipe
from tests.gpu.devices import AMPERE, DEVICE, GPUS, ON_GPU
from tests.support import reference
from tests.support.network import beyond_loopback, listening_sockets
from tests.support.runs import assert_same_run, before_the_job, interrupted_at, largest_difference

pytestmark = pytest.mark.slow

STEPS = 8


@pytest.mark.parametrize("task", reference.AUTO_CLASSES)
def test_fp32_matches_plain_pytorch_and_bf16_stays_close(train, task):
    initial = train(task, max_steps=1, learning_rate=0)
    model, losses, norms = reference.train(task, initial.model, train.options(task), STEPS)

    def error(run):
        return largest_difference(reference.load(task, run.model)[0].state_dict(), expected)

    expected, fp32 = model.state_dict(), train(task, max_steps=STEPS)
    assert fp32.record["recipe"]["device_type"] == DEVICE
    assert fp32.column("loss") == pytest.approx(losses, abs=1e-4)
    assert fp32.column("grad_norm") == pytest.approx(norms, rel=1e-3)
    assert error(fp32) <= 1e-5

    bf16 = train(task, max_steps=STEPS, precision="bf16")
    assert bf16.column("loss") == pytest.approx(losses, rel=2e-2)
    assert bf16.column("loss") != pytest.approx(losses, abs=1e-5)
    assert {weight.dtype for weight in bf16.weights.values()} == {torch.float32}
    assert error(bf16) < 0.1 * error(initial)


@pytest.mark.parametrize("kind", ["embedding", "seq2seq", "masked-lm", "experts"])
def test_the_other_tasks_train_as_on_the_cpu_with_dropout(train, tiny, kind):
    options = recipe(tiny, kind, 0.3) | {"max_steps": 4}
    expected = train("sft", **options)
    assert_same_run(train("sft", **options | {"device": DEVICE}), expected)
    bf16 = train("sft", **options | {"device": DEVICE}, precision="bf16", strategy="fsdp")
    assert bf16.column("loss") == pytest.approx(expected.column("loss"), rel=5e-2)


def test_adamw_with_clipping_follows_a_plain_loop(train):
    changes = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1}
    options = train.options("sft", max_steps=STEPS, **changes)
    model, losses, _ = reference.train("sft", options["model"], options, STEPS)
    run = train("sft", **options)
    assert run.column("loss") == pytest.approx(losses, abs=1e-4)
    trained, _ = reference.load("sft", run.model)
    assert largest_difference(trained.state_dict(), model.state_dict()) <= 1e-4


def test_the_defaults_choose_a_gpu_and_bf16_where_there_are_any(train):
    run = train("classification", device="auto", precision=None, max_steps=1)
    recipe = run.record["recipe"]
    assert (recipe["device_type"], recipe["precision"]) == (DEVICE, "bf16" if AMPERE else "fp32")


@pytest.mark.parametrize("task", ["classification", "sft"])
def test_lora_trains_as_on_the_cpu(train, task):
    options = {"lora_rank": 2, "lora_dropout": 0, "max_steps": STEPS}
    expected = train(task, **options, device="cpu")
    assert_same_run(train(task, **options), expected)
    bf16 = train(task, **options, precision="bf16", strategy="fsdp")
    assert bf16.column("loss") == pytest.approx(expected.column("loss"), rel=2e-2)


@pytest.mark.parametrize("task", ["classification", "causal-lm"])
def test_gradient_checkpointing_repeats_the_same_dropout(train, large, task):
    options = large(task) | {"exact": True, "precision": "bf16", "max_steps": 3}
    run = train(task, **options, gradient_checkpointing=True)
    assert run.model_bytes == train(task, **options).model_bytes


@pytest.mark.parametrize(
    ("task", "workers", "strategy"),
    [
        ("classification", 2, "ddp"),
        ("sft", 1, "fsdp"),
        ("sft", 2, "fsdp"),
        ("causal-lm", 3, "ddp"),
        ("classification", 1, "zero1"),
        ("causal-lm", 2, "zero2"),
        ("sft", 1, "zero3"),
        ("sft", 2, "zero3"),
        *[("sft", GPUS, strategy) for strategy in ("ddp", "fsdp") if GPUS > 2],
    ],
)
def test_the_layout_does_not_change_a_model_with_dropout(train, large, task, workers, strategy):
    options = large(task) | {"eval_fraction": 0.2}
    run = train(task, **options, workers=workers, strategy=strategy)
    assert_same_run(run, train(task, **options))


@pytest.mark.parametrize("layout", [{}, {"exact": True}, {"strategy": "fsdp"}])
def test_the_devices_own_backend_sums_what_a_step_shares_and_stays_on_loopback(train, layout):
    """One worker normally skips its reductions. Here it makes them, which on a GPU is with NCCL."""
    reduced_on = set()

    def reduce(tensor):
        reduced_on.add(tensor.device.type)
        dist.all_reduce(tensor)
        return tensor

    expected, before = train("sft", 0.3, max_steps=3), set(listening_sockets(None))
    with (
        process.process_group(torch.device(DEVICE, 0)),
        mock.patch.object(group, "sum_in_place", reduce),
    ):
        assert_same_run(train("sft", 0.3, max_steps=3, **layout), expected)
        assert beyond_loopback(set(listening_sockets(None)) - before) == []
    assert DEVICE in reduced_on


def test_attention_avoids_cudnn_while_isotrain_runs_a_model_and_only_then(train, tiny):
    allowed = []

    def attention(*arguments, real=torch.nn.functional.scaled_dot_product_attention, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    model, data = tiny.model("llama"), tiny.data("sft", 3)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attention):
        train("sft", max_steps=1, gradient_checkpointing=True)
        isotrain.evaluate(model, data, device=DEVICE)
        isotrain.predict(model, ["w1"], max_new_tokens=2, device=DEVICE)
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_run_leaves_the_callers_generator_alone(train):
    generator = torch.cuda if ON_GPU else torch
    before = generator.get_rng_state()
    train("classification", 0.3, max_steps=2)
    assert torch.equal(generator.get_rng_state(), before)


def test_running_out_of_memory_is_explained_and_the_run_can_go_on(train, monkeypatch):
    def allocate(worker):
        torch.empty(2**50, dtype=torch.int8, device=worker.device)

    options = train.options("classification", max_steps=4, save_steps=1)
    with monkeypatch.context() as patch:
        before_the_job(patch, interrupted_at(3, allocate))
        with pytest.raises(RunError, match=r"ran out of memory.*--micro-batch-tokens") as raised:
            isotrain.train(**options)
    assert re.search(r"\([^\n]+\)\. To use less memory", str(raised.value))
    run = train("classification", **options | {"micro_batch_tokens": 32})
    assert_same_run(run, train("classification", max_steps=4))
