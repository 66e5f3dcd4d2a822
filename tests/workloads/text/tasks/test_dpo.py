import json
import math
import random
import shutil
import weakref

import numpy as np
import pytest
import torch

import isotrain
from isotrain import InputError
from isotrain.commands.trained import TrainedModel
from isotrain.engine.feed import to_device
from isotrain.models.dropout import RowMasks
from isotrain.models.fast import output_layer, packer_of, speed_up
from isotrain.workers.machine import torch_threads
from isotrain.workloads import reference
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.dpo import PreferenceTuning
from tests.support.promise import assert_one_model_through_a_kill
from tests.support.runs import assert_same_run, flags, invoke, largest_difference, rewind
from tests.support.tiny import build, sentence, write_rows
from tests.workloads.text.tasks import plain_dpo

SCORES = ("loss", "reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


def pairs(count, seed=0):
    """Chosen answers start with w1, and rejected ones with w2."""
    generator = random.Random(seed)

    def text(start, lengths):
        return f"{start} {sentence(generator, generator.choice(lengths))}"

    return [
        {
            "prompt": text("w0", [1, 3, 20]),
            "chosen": text("w1", [1, 2, 12]),
            "rejected": text("w2", [1, 2, 12]),
        }
        for _ in range(count)
    ]


def saved(folder, family, **changes):
    torch.manual_seed(0)
    for part in build(family, 0.0, **changes):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def one_thread():
    """The plain loop's many tiny operations crawl if their threads wait for a busy core."""
    with torch_threads(1):
        yield


@pytest.fixture
def recipe(tiny, tmp_path):
    data = {
        "train_data": write_rows(tmp_path / "train.jsonl", pairs(13)),
        "eval_data": write_rows(tmp_path / "eval.jsonl", pairs(8, seed=1)),
    }
    return tiny.recipe("sft") | data | {"micro_batch_tokens": 150, "max_steps": 4}


@pytest.fixture
def tune(recipe, train):
    return lambda **changes: train("sft", **recipe | changes)


def assert_evaluate_repeats_training(run, recipe, **options):
    found = isotrain.evaluate(model=run, data=recipe["eval_data"], **options)
    assert abs(found["reward_margin"]) > 1e-3
    for name in SCORES:
        assert found[name] == pytest.approx(run.column(f"eval_{name}")[-1], abs=1e-5)
    return found


@pytest.mark.parametrize(
    ("family", "config", "freeze", "packed"),
    [
        ("llama", {}, None, True),
        ("llama", {}, "model.embed_tokens.weight", True),  # The output layer is tied to it.
        pytest.param("gpt2", {}, None, True, marks=pytest.mark.full),
        (
            "gemma2",
            {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0},
            None,
            True,
        ),
        pytest.param("llama", DYNAMIC, None, False, marks=pytest.mark.full),
        ("olmo2", {"pad_token_id": 2}, None, False),
    ],
)
def test_weights_equal_a_plain_loops(tune, tmp_path, monkeypatch, family, config, freeze, packed):
    monkeypatch.setitem(output_layer.CHUNK_LOGITS, "cpu", 1000)
    paths, real = set(), PreferenceTuning.loss

    def loss(task, model, batch):
        paths.add(packer_of(model) is not None)
        return real(task, model, batch)

    monkeypatch.setattr(PreferenceTuning, "loss", loss)
    start = saved(tmp_path / "start", family, **config)
    settings = {"global_batch_size": 13, "lr_scheduler": "constant", "dpo_beta": 0.3}
    run = tune(model=start, freeze=freeze and [freeze], **settings)
    model, losses = plain_dpo.train(
        start, pairs(13), steps=4, rate=0.05, beta=0.3, frozen_names=[freeze]
    )
    assert paths == {packed}
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    assert losses[-1] < losses[0] - 0.02
    expected = model.state_dict()
    assert largest_difference(run.weights, {name: expected[name] for name in run.weights}) < 1e-5


def one_pass(device="cpu", *, fast, bf16=False):
    """Return the model, and its loss with dropout on three pairs, after the backward pass."""
    torch.manual_seed(0)
    model, tokenizer = build("gpt2", dropout=0.2)
    settings = TaskSettings(task="dpo", max_length=64, details={"beta": 0.1})
    task, device = PreferenceTuning(settings, model.config, tokenizer), torch.device(device)
    model.to(device)
    if fast:
        speed_up(model)
    examples = [
        {
            "chosen_input_ids": np.r_[10 : 10 + prompt, 30 : 30 + good],
            "rejected_input_ids": np.r_[10 : 10 + prompt, 50 : 50 + bad],
            "prompt_length": [prompt],
            "reference": np.float32([-4 * good, -4 * bad]),
        }
        for prompt, good, bad in [(30, 2, 25), (1, 9, 1), (4, 3, 3)]
    ]
    with (
        RowMasks(np.uint64([1, 2, 3]), device).applied(),
        torch.autocast("cpu", torch.bfloat16, enabled=bf16),
    ):
        loss = task.loss(model, to_device(task.collate(examples), device)).loss_sum
    loss.backward()
    return model, loss


@pytest.mark.parametrize(("bf16", "within"), [(False, 1e-5), (True, 0.05)])
def test_a_shared_prompt_gives_the_plain_paths_gradients_with_dropout_on(bf16, within):
    (fast, loss), (plain, expected) = (one_pass(fast=fast, bf16=bf16) for fast in (True, False))
    assert loss.item() == pytest.approx(expected.item(), rel=within)
    for found, wanted in zip(fast.parameters(), plain.parameters(), strict=True):
        assert (found.grad - wanted.grad).norm() < within * wanted.grad.norm()


def test_a_pass_never_waits_for_the_device():
    model, loss = one_pass("meta", fast=True)  # Reading a value of a meta tensor would raise.
    assert loss.is_meta
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", pytest.param("olmo2", marks=pytest.mark.full)])
def test_one_model_through_a_kill(recipe, tiny, tmp_path, monkeypatch, pooled_workers, family):
    options = recipe | {"model": tiny.model(family, dropout=0.2)}
    alone, _ = assert_one_model_through_a_kill(options, tmp_path, monkeypatch)
    assert abs(alone.column("loss")[0] - math.log(2)) > 1e-3  # Dropout was on.


def test_a_resumed_run_does_not_compute_the_reference_again(tune, monkeypatch):
    splits, real = [], reference.compute_reference

    def compute(forward, feed, *rest):
        splits.append(feed.examples.name)
        return real(forward, feed, *rest)

    monkeypatch.setattr(reference, "compute_reference", compute)
    saving = {"save_steps": 2, "keep_checkpoints": 2}
    run = tune(**saving)
    weights = run.model_bytes
    assert tune(output_dir=rewind(run, 2), **saving).model_bytes == weights
    assert splits == ["train_data", "eval_data"]


@pytest.mark.parametrize(
    "layout",
    [
        {"gradient_checkpointing": True},
        {"workers": 2, "strategy": "fsdp"},
        *(
            pytest.param({"workers": 2, "strategy": f"zero{n}"}, marks=pytest.mark.full)
            for n in "123"
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "adapter",
    [
        {},
        pytest.param({"lora_rank": 2, "lora_dropout": 0.1}, marks=pytest.mark.full),
        pytest.param({"lora_rank": 2, "add_tokens": ["1 w"]}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_every_layout_trains_the_same_model(tune, tiny, layout, adapter):
    options = adapter | {"model": tiny.model("llama", dropout=0.2)}
    assert_same_run(tune(**options, **layout), tune(**options))


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.full)])
def test_an_exact_run_has_the_same_bytes_on_two_workers(tune, tiny, strategy):
    options = {"model": tiny.model("llama", dropout=0.2), "exact": True}
    assert tune(**options, workers=2, strategy=strategy).model_bytes == tune(**options).model_bytes


def test_experts_get_the_stock_balance_loss_of_both_answers(tune, tmp_path):
    sizes = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    start = saved(tmp_path / "start", "mixtral", **sizes)
    run = tune(model=start, global_batch_size=13, max_steps=1)
    model, tokenizer = plain_dpo.load(start)
    tokenizer.pad_token = "<end>"
    texts = [
        f"User:\n{row['prompt']}\nAssistant:\n{row[side]}<end>"
        for row in pairs(13)
        for side in ("chosen", "rejected")
    ]
    balance = model(**tokenizer(texts, padding=True, return_tensors="pt")).aux_loss.item()
    assert run.column("loss") == pytest.approx([math.log(2) + 0.5 * balance], abs=1e-5)


@pytest.mark.parametrize("adapter", [{}, {"lora_rank": 2}], ids=str)
def test_the_export_is_a_stock_model_with_the_runs_scores_and_answers(
    tune, recipe, tmp_path, adapter
):
    run = tune(dpo_beta=0.3, **adapter)
    found = assert_evaluate_repeats_training(run, recipe)
    (model, tokenizer), (frozen, _) = map(plain_dpo.load, (run.model, recipe["model"]))
    with torch.no_grad():
        margins = plain_dpo.margins(model, frozen, tokenizer, pairs(8, seed=1), beta=0.3)
    assert found["reward_margin"] == pytest.approx(float(margins.mean()), abs=1e-5)
    assert found["reward_accuracy"] == float((margins > 0).float().mean())

    output = tmp_path / "answers.jsonl"
    isotrain.predict(model=run, data=recipe["eval_data"], output=output, max_new_tokens=5)
    rows = list(map(json.loads, output.read_text().splitlines()))
    assert len(rows) == 8
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        assert row["prediction"] == tokenizer.decode(new).removesuffix("<end>")


def test_predict_answers_the_prompt_inside_a_whole_chat(tune, recipe, tmp_path):
    transcripts = [
        {
            side: f"Human: {row['prompt']}\n\nAssistant: {row[side]}"
            for side in ("chosen", "rejected")
        }
        for row in pairs(8, seed=1)
    ]
    run, answers = tune(train_data=transcripts, eval_data=None), []
    for number, data in enumerate([transcripts, recipe["eval_data"]]):
        output = tmp_path / f"{number}.jsonl"
        isotrain.predict(model=run, data=data, output=output, max_new_tokens=5)
        answers.append([json.loads(line)["prediction"] for line in output.read_text().splitlines()])
    assert answers[0] == answers[1]
    assert len(set(answers[0])) > 1


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"add_tokens": ["1 w"]}, marks=pytest.mark.full),
        {"lora_rank": 2, "add_tokens": ["1 w"]},
        pytest.param({"lora_rank": 2, "quantize": "nf4"}, marks=pytest.mark.full),
        pytest.param(
            {"lora_rank": 2, "lora_targets": ["embed_tokens", "q_proj"]}, marks=pytest.mark.full
        ),
    ],
    ids=str,
)
def test_evaluate_rebuilds_a_starting_model_that_differs_from_its_files(tune, recipe, options):
    assert_evaluate_repeats_training(tune(**options), recipe)


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "quantize": "nf4"}], ids=str)
def test_in_bf16_evaluate_is_near_training(tune, recipe, options):
    run = tune(precision="bf16", **options)
    assert run.column("loss")[0] == pytest.approx(math.log(2), abs=0.01)
    found = isotrain.evaluate(model=run, data=recipe["eval_data"], precision="bf16")
    assert found["loss"] == pytest.approx(run.column("eval_loss")[-1], abs=0.01)


def test_evaluate_holds_one_model_at_a_time(tune, recipe, monkeypatch):
    run, models, real = tune(), [], TrainedModel.load

    def load(*arguments, **named):
        assert not any(earlier() for earlier in models)
        models.append(weakref.ref(model := real(*arguments, **named)))
        return model

    monkeypatch.setattr(TrainedModel, "load", load)
    assert_evaluate_repeats_training(run, recipe)
    assert len(models) == 2


@pytest.mark.full
def test_evaluate_gives_the_same_scores_on_two_workers(tune, recipe):
    assert_evaluate_repeats_training(tune(), recipe, workers=2)


def test_evaluate_needs_the_unchanged_starting_model(tune, recipe, tmp_path):
    start, data = saved(tmp_path / "start", "llama"), recipe["eval_data"]
    run = tune(model=start)
    with pytest.raises(InputError, match=r"did not train .*start with dpo"):
        isotrain.evaluate(model=start, data=data, task="dpo")
    shutil.copy(run.model / "model.safetensors", start)
    with pytest.raises(InputError, match="start has changed since"):
        isotrain.evaluate(model=run, data=data)
    shutil.rmtree(start)
    with pytest.raises(InputError, match="start can't be opened"):
        isotrain.evaluate(model=run, data=data)
    isotrain.predict(model=run, data=data, output=tmp_path / "out.jsonl", max_new_tokens=1)


def test_replay_gives_each_pairs_loss(tune):
    run = tune(save_steps=2, keep_checkpoints=2)
    replayed = json.loads(invoke("replay", run.folder, "--step", 3, "--json").stdout)
    losses = [row["loss"] for row in replayed["rows"]]
    assert replayed["matches"]
    assert len(set(losses)) == 7
    assert sum(losses) == pytest.approx(run.column("loss")[2], abs=1e-6)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_dry_run_shows_both_answers_and_warns_of_dropout(recipe, tiny, dropout):
    options = {"model": tiny.model("gpt2", dropout), "train_data": recipe["train_data"]}
    shown, first = invoke("train", *flags(options), "--dry-run").output, pairs(1)[0]
    assert f"⟦{first['chosen']}<end>⟧\nrather than\n⟦{first['rejected']}<end>⟧" in shown
    assert ("trains with dropout" in shown) == bool(dropout)


def test_a_model_that_does_not_generate_is_refused(tune, tiny):
    with pytest.raises(InputError, match="a bert model, which can't do dpo"):
        tune(model=tiny.model("bert"))
