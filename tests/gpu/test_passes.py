"""How a step runs on the device: its passes, their masks, their kernels and their memory."""

from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import isotrain
from benchmarks.speed import random_models, works
from isotrain.engine.step import Stepper
from isotrain.workers.process import free_memory
from tests.commands.test_cuts import with_memory_for
from tests.gpu.devices import AMPERE, DEVICE, ON_GPU
from tests.support.runs import assert_same_run, before_the_job, interrupted_at
from tests.support.tiny import write_rows

pytestmark = pytest.mark.slow

FAST = [("classification", "bert"), ("causal-lm", "gpt2"), ("sft", "llama")]
PLAIN = ("sft", "gpt_neox")


@contextmanager
def passes_in_steps():
    """Collects, for each pass of a training step, the number of tokens that the model embeds."""
    sizes = []

    def note(_module, inputs):
        sizes.append(inputs[0].numel())

    def take(self, *arguments, real=Stepper.take):
        with self.strategy.objective.model.get_input_embeddings().register_forward_pre_hook(note):
            return real(self, *arguments)

    with mock.patch.object(Stepper, "take", take):
        yield sizes


@contextmanager
def host_waits_refused():
    """Only CUDA can tell. Without it, tests/models/test_fast.py checks on the meta device."""
    if not ON_GPU:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device=DEVICE).item()
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def with_peak_bytes(function):
    """The function's result, and the most GPU memory that torch had allocated meanwhile."""
    free_memory(torch.device(DEVICE))
    torch.cuda.reset_peak_memory_stats()
    return function(), torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(("task", "family"), [*FAST, PLAIN])
def test_dropout_is_the_same_in_one_pass_in_many_and_on_the_cpu(train, large, task, family):
    options = large(task, family) | {"max_steps": 4}
    with passes_in_steps() as few:
        whole = train(task, **options | {"micro_batch_tokens": None})
    with passes_in_steps() as many:
        by_row = train(task, **options | {"micro_batch_tokens": 1})
    assert len(few) < len(many)
    assert whole.record["fixed_cut"] is None
    assert_same_run(by_row, whole)
    assert_same_run(train(task, **options, device="cpu"), whole)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("task", "family"), FAST)
def test_a_step_is_one_pass_without_padding(train, large, capsys, task, family, precision):
    options = large(task, family) | {"max_steps": 2, "micro_batch_tokens": None}
    with passes_in_steps() as sizes:
        run = train(task, **options, precision=precision)
    assert "fast path is off" not in capsys.readouterr().err
    assert sizes == run.column("tokens")


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("classification", {}),
        ("token-classification", {}),
        ("causal-lm", {"gradient_checkpointing": True}),
        ("sft", {"micro_batch_tokens": 40}),
        ("sft", {"lora_rank": 2, "lora_dropout": 0.1}),
    ],
)
def test_the_host_never_waits_for_the_device_inside_a_step(train, task, changes):
    guarded = []

    def take(self, step, *rest, real=Stepper.take):
        if step == 1:  # It makes the optimiser's state, and lets the libraries start.
            return real(self, step, *rest)
        guarded.append(step)
        with host_waits_refused():
            return real(self, step, *rest)

    recipe = {"optimizer": "adamw", "learning_rate": 1e-3, "max_grad_norm": 1, "precision": "bf16"}
    with mock.patch.object(Stepper, "take", take):
        run = train(task, 0.3, max_steps=3, **recipe, **changes)
    assert guarded == run.steps[1:] == [2, 3]


def test_a_pass_that_runs_out_of_memory_is_split(train, large, monkeypatch, request, capsys):
    options = large("classification") | {"global_batch_size": 37, "max_steps": 3}

    def run(tokens):
        return train("classification", **options | {"micro_batch_tokens": tokens})

    if ON_GPU:
        (_, least), (expected, most) = (with_peak_bytes(lambda n=n: run(n)) for n in (1, 10**6))
        free_memory(torch.device(DEVICE))
        request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
        limit = least + (most - least) * 3 / 4
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    else:
        expected = run(10**6)
        before_the_job(monkeypatch, with_memory_for(300, "backward"))
    assert "ran out of memory" not in capsys.readouterr().err
    assert_same_run(run(10**6), expected)
    assert "Worker 0 ran out of memory in a pass of" in capsys.readouterr().err


@pytest.mark.full  # CI compiles on the CPU elsewhere, and it is slow.
def test_compiled_layers_give_the_same_model(train, large):
    from torch._dynamo.utils import counters

    options = large("sft") | {"max_steps": 3}
    counters.clear()
    assert_same_run(train("sft", **options, compile=True), train("sft", **options))
    assert counters["stats"]["unique_graphs"] > 0


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_products_are_rounded_to_tf32_only_on_request(train, monkeypatch, precision):
    value, products = 1 + 2**-12, []  # TF32 has ten bits after the point.

    def multiply(_worker=None):
        matrix = torch.full((1024, 1024), value, device=DEVICE)
        products.append((matrix @ torch.eye(1024, device=DEVICE))[0, 0].item())

    expected = train("sft", 0.3, max_steps=3)
    before_the_job(monkeypatch, interrupted_at(2, multiply))
    run = train("sft", 0.3, max_steps=3, precision=precision)
    multiply()
    assert products == [1 if AMPERE and precision == "tf32" else value, value]
    assert run.column("loss") == pytest.approx(expected.column("loss"), rel=1e-2)


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="it is not installed")
def test_4_bit_weights_train_as_on_the_cpu(train):
    options = {"lora_rank": 2, "lora_dropout": 0.2, "max_steps": 4}
    expected = train("sft", 0.3, **options, quantize="nf4", device="cpu")
    assert_same_run(train("sft", 0.3, **options, quantize="nf4"), expected)
    bf16 = train("sft", 0.3, **options, quantize="nf4", precision="bf16", strategy="fsdp")
    assert bf16.column("loss") == pytest.approx(expected.column("loss"), rel=2e-2)
    unrounded = train("sft", 0.3, **options)
    assert unrounded.column("loss") != pytest.approx(expected.column("loss"), abs=1e-4)


@pytest.mark.parametrize("name", ["mixed", "sft"])
def test_plan_foresees_the_largest_pass_and_a_gpus_peak(train, tmp_path, name):
    """On a GPU, these are BERT-base and SmolLM2-360M. Other tests measure a CPU's peak."""
    work = (works.on_a_gpu(memory_bytes=0) if ON_GPU else works.tiny())[name]
    random_models.save_random_model(work, tmp_path / "model", DEVICE)
    rows = work.corpus.invent(32, random_models.words_of(work))
    options = {
        "model": tmp_path / "model",
        "train_data": write_rows(tmp_path / "rows.jsonl", rows),
        "task": work.task,
        "max_length": work.max_length,
        "global_batch_size": 16,
        "micro_batch_tokens": 8192,
        "max_steps": 2,
        "device": DEVICE,
    }
    plan = isotrain.plan(**options)

    def run():
        with passes_in_steps() as sizes:
            isotrain.train(**options, output_dir=tmp_path / "run")
        return sizes

    sizes, peak = with_peak_bytes(run) if ON_GPU else (run(), None)
    assert plan.fits
    assert plan.pass_tokens == max(sizes)
    if ON_GPU:  # torch doesn't see the part that CUDA itself takes.
        assert plan.peak_bytes - plan.parts["runtime"] == pytest.approx(peak, rel=0.15)
