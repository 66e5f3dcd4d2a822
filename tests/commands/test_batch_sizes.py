"""`evaluate` and `predict` size their batches for the device, and survive too little memory."""

import weakref

import pytest
import torch
import transformers

import isotrain
from isotrain import RunError
from isotrain.commands.batch_sizes import batch_tokens
from isotrain.commands.evaluate import worker
from isotrain.models.building import Architecture
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workers.machine import Hardware
from isotrain.workloads.text.tasks.classification import Classification
from isotrain.workloads.text.tasks.generative import GenerativeTask
from tests.support.tiny import make_rows

GIB = 2**30
LLAMA_8B = transformers.LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
)


def pretend(monkeypatch, hardware):
    """Plan for `hardware`, and compute on the CPU."""
    monkeypatch.setattr(InProcessLauncher, "hardware", lambda self: hardware)
    monkeypatch.setattr(InProcessLauncher, "_device", lambda self: torch.device("cpu"))


def before_each_batch(monkeypatch, task, action):
    def infer(self, model, examples, *rest, real=task.infer):
        action(model, examples)
        return real(self, model, examples, *rest)

    monkeypatch.setattr(task, "infer", infer)


@pytest.mark.parametrize(
    ("hardware", "precision", "batches"),
    [
        (Hardware("cpu"), None, [(32, torch.float32)] * 16 + [(8, torch.float32)]),
        (Hardware("cuda", True, 24 * GIB), None, [(512, torch.bfloat16), (8, torch.bfloat16)]),
        (Hardware("cuda", True, 24 * GIB), "fp32", [(512, torch.float32), (8, torch.float32)]),
        (Hardware("cuda", False, 16 * GIB), None, [(512, torch.float32), (8, torch.float32)]),
    ],
)
def test_a_gpu_generates_hundreds_of_rows_at_once_in_bf16(
    tiny, monkeypatch, hardware, precision, batches
):
    seen = []
    pretend(monkeypatch, hardware)
    before_each_batch(monkeypatch, GenerativeTask, lambda m, e: seen.append((len(e), m.dtype)))
    isotrain.predict(tiny.model("gpt2"), ["w1 w2"] * 520, max_new_tokens=2, precision=precision)
    assert seen == batches


def test_a_gpu_classifies_and_evaluates_in_large_batches_in_bf16(train, monkeypatch):
    run, rows, seen = train("classification", max_steps=1), make_rows("classification", 600), []
    in_fp32, in_bf16 = (isotrain.evaluate(run, rows, precision=p)["loss"] for p in ("fp32", "bf16"))
    pretend(monkeypatch, Hardware("cuda", True, 24 * GIB))
    before_each_batch(monkeypatch, Classification, lambda _, examples: seen.append(len(examples)))
    isotrain.predict(run, rows)
    assert sum(seen) == 600
    assert len(seen) <= 3
    loss = isotrain.evaluate(run, rows)["loss"]
    assert abs(loss - in_bf16) < abs(loss - in_fp32)


@pytest.mark.parametrize("memory", [24 * GIB, 80 * GIB])
def test_an_8b_models_batch_takes_a_fair_part_of_what_its_weights_leave(memory):
    model, gpu = Architecture("AutoModelForCausalLM", LLAMA_8B), Hardware("cuda", True, memory)
    left = memory - 2 * 8_030_261_248
    # A token has 128 KiB of cached keys and values, or in evaluation two rows of fp32 logits.
    assert left / 8 < batch_tokens(model, gpu, 2, generates=True) * 128 * 2**10 < left / 2
    assert left / 8 < batch_tokens(model, gpu, 2, generates=False) * 128256 * 8 < left / 2


@pytest.mark.parametrize("family", ["gemma4", "mamba", "blt"])
def test_models_with_unequal_layers_or_without_attention_get_a_size(family):
    model = Architecture("AutoModelForCausalLM", transformers.AutoConfig.for_model(family))
    assert 640 <= batch_tokens(model, Hardware("cpu"), 4, generates=True) <= 16_384


def test_a_batch_that_runs_out_of_memory_is_split_and_gives_the_same_texts(tiny, monkeypatch):
    prompts = [row["text"] for row in make_rows("causal-lm", 40)]
    options = {"model": tiny.model("llama"), "data": prompts, "max_new_tokens": 4, "temperature": 1}
    expected, sizes, held = isotrain.predict(**options), [], weakref.WeakSet()

    def allocate(model, examples):
        assert not held, "the failed batch still holds its memory"
        sizes.append(len(examples))
        activations = torch.empty(1)
        held.add(activations)
        torch.empty(2**50 if len(examples) > 5 else 1, dtype=torch.int8)

    before_each_batch(monkeypatch, GenerativeTask, allocate)
    assert isotrain.predict(**options) == expected
    assert max(sizes) > 5
    assert sum(size for size in sizes if size <= 5) == 40


@pytest.mark.parametrize("task", ["token-classification", "sft"])
def test_an_evaluation_that_runs_out_of_memory_gives_the_same_scores(train, monkeypatch, task):
    run, rows, sizes = train(task, max_steps=2), make_rows(task, 30), []
    expected = isotrain.evaluate(run, rows)

    def loss(task, model, batch, info, real=worker.task_loss):
        sizes.append(len(batch["input_ids"]))
        torch.empty(2**50 if sizes[-1] > 3 else 1, dtype=torch.int8)
        return real(task, model, batch, info)

    monkeypatch.setattr(worker, "task_loss", loss)
    assert isotrain.evaluate(run, rows) == pytest.approx(expected, rel=1e-5)
    assert max(sizes) > 3


@pytest.mark.parametrize(
    ("fail", "message", "tries"),
    [
        (lambda: torch.empty(2**50, dtype=torch.int8), "ran out of memory", [4, 2, 1]),
        (lambda: torch.ones(2) @ torch.ones(3), "inconsistent tensor size", [4]),
    ],
)
def test_what_a_split_cannot_cure_is_reported(tiny, monkeypatch, fail, message, tries):
    sizes = []
    before_each_batch(monkeypatch, GenerativeTask, lambda _, e: (sizes.append(len(e)), fail()))
    with pytest.raises(RunError, match=message):
        isotrain.predict(tiny.model("gpt2"), ["w1"] * 4, max_new_tokens=2)
    assert sizes == tries
