"""Every fast path computes the function that the stock model does."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import WeightPlan
from isotrain.models.building import Loaded, enable_gradient_checkpointing
from isotrain.models.fast import next_token_loss_of, output_layer, packer_of, products, speed_up
from isotrain.models.fast.dropout import dropout_factors
from isotrain.models.fast.families import FAMILIES, family_of
from isotrain.models.lora import add_adapters
from isotrain.workloads.text.tasks.base import IGNORED, TaskSettings, logits_of, pad
from isotrain.workloads.text.tasks.sft import SupervisedFineTuning
from tests.support.runs import assert_same_run, before_the_job
from tests.support.tiny import text_tokenizer
from tests.support.variants import VISION

LENGTHS = [19, 17, 9, 9, 5, 2, 1]
MICRO_BATCHES = [(2, 11), (2, 12), (3, 13)]
SIZE = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 101}
SIZE |= {"max_position_embeddings": 32, "initializer_range": 0.2, "intermediate_size": 20}
SIZE |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 6}
WINDOWED = GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "distilbert": {"hidden_dim": 20},
    "modernbert": {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": WINDOWED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.05},
    "gemma3_text": WINDOWED | {"final_logit_softcapping": 2.0},
    "gemma3": WINDOWED | {"final_logit_softcapping": 2.0},
}
DECODERS = [name for name, family in FAMILIES.items() if family.decoder]
ENCODERS = [name for name in FAMILIES if name not in DECODERS]


def build(family, head, dropout=0.0, **changes):
    settings = SIZE | SETTINGS.get(family, {}) | changes
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(family, **settings)
    for name in config.get_text_config().to_dict():
        if name.endswith(("dropout", "dropout_prob", "pdrop")):
            setattr(config.get_text_config(), name, dropout)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


@pytest.fixture
def onednn(monkeypatch):
    """On any processor, and for tiny matrices too."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_SMALLEST_MATRIX", 0)


def examples():
    generator = np.random.default_rng(0)
    # The padding's id appears among the tokens too, which shifts RoBERTa's positions.
    rows = [generator.integers(1, 9, length) for length in LENGTHS]
    return [{"input_ids": ids, "labels": np.where(ids % 3, ids, IGNORED)} for ids in rows]


def language_task(model):
    settings = TaskSettings(task="sft", max_length=32)
    return SupervisedFineTuning(settings, model.config, text_tokenizer())


def loss_of(model, rows, micro_batches):
    """A language model's loss as training takes it, or a stand-in for an encoder's."""
    if model.config.model_type not in ENCODERS:
        task = language_task(model)
        return task.loss(model, task.collate(rows) | {"micro_batches": micro_batches})[0]
    ids = [row["input_ids"] for row in rows]
    batch = {"input_ids": pad(ids, 1), "attention_mask": pad([row * 0 + 1 for row in ids], 0)}
    if model.config.model_type == "bert":
        batch["token_type_ids"] = pad([row % 2 for row in ids], 0)
    logits = logits_of(model, batch | {"micro_batches": micro_batches})
    if logits.ndim == 3:
        logits = logits[batch["attention_mask"].bool()]
    return -logits.log_softmax(-1)[:, 0].sum()


def stock_language_loss(model, rows):
    ids = [row["input_ids"] for row in rows]
    mask, labels = pad([row * 0 + 1 for row in ids], 0), pad([r["labels"] for r in rows], IGNORED)
    inputs = {"input_ids": pad(ids, 1), "attention_mask": mask, "labels": labels}
    return model(**inputs, num_items_in_batch=1).loss


def assert_same_function(model, loss, other, other_loss):
    for value in (loss, other_loss):
        (value / 7).backward()
    assert loss.item() == pytest.approx(other_loss.item(), rel=1e-5)
    gradients, others = (
        {name: p.grad for name, p in m.named_parameters() if p.requires_grad}
        for m in (model, other)
    )
    torch.testing.assert_close(gradients, others, atol=1e-5, rtol=1e-4)


def sped_up(model, device_type="cpu"):
    fast = copy.deepcopy(model)
    speed_up(fast, device_type)
    assert (packer_of(fast) is not None) == (device_type == "cpu")
    return fast


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("family", DECODERS)
def test_a_language_models_loss_and_gradients_are_its_own(monkeypatch, family, device_type):
    """With "cuda", the paths chosen for a GPU are run on the CPU."""
    monkeypatch.setitem(output_layer._CHUNK_LOGITS, "cpu", 1000)
    stock, rows = build(family, "CausalLM"), examples()
    fast = sped_up(stock, device_type)
    assert next_token_loss_of(fast)
    loss = loss_of(fast, rows, MICRO_BATCHES)
    assert_same_function(fast, loss, stock, stock_language_loss(stock, rows))
    with torch.no_grad():
        assert loss_of(fast.eval(), rows, None).item() == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [*[(name, {}) for name in ENCODERS], ("modernbert", {"classifier_pooling": "mean"})],
)
def test_an_encoders_loss_and_gradients_are_its_own(family, changes, head):
    stock = build(family, head, **changes)
    fast = sped_up(stock)
    fast_loss, loss = (loss_of(model, examples(), MICRO_BATCHES) for model in (fast, stock))
    assert_same_function(fast, fast_loss, stock, loss)


@pytest.mark.parametrize("family", FAMILIES)
def test_spelt_out_attention_is_the_fused_one(family):
    """A rate that rounds to nothing takes dropout's path and drops nothing."""
    head = "CausalLM" if family in DECODERS else "SequenceClassification"
    fused, spelt_out = sped_up(build(family, head)), sped_up(build(family, head, dropout=1e-9))
    loss, other = (loss_of(model, examples(), MICRO_BATCHES) for model in (fused, spelt_out))
    assert_same_function(fused, loss, spelt_out, other)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_is_the_same_joined_apart_and_recomputed(family):
    head = "CausalLM" if family in DECODERS else "SequenceClassification"
    stock = build(family, head, dropout=0.3)
    apart, rows = sped_up(stock), examples()
    enable_gradient_checkpointing(stock)
    joined = sped_up(stock)
    parts = zip([rows[:2], rows[2:4], rows[4:]], MICRO_BATCHES, strict=True)
    total = sum(loss_of(apart, own, [micro_batch]) for own, micro_batch in parts)
    assert_same_function(joined, loss_of(joined, rows, MICRO_BATCHES), apart, total)
    assert loss_of(apart, rows, [(2, 11), (2, 12), (3, 14)]).item() != pytest.approx(total.item())


@pytest.mark.parametrize("family", FAMILIES)
def test_products_through_onednn_give_the_models_own_loss_and_gradients(onednn, family):
    decodes, rows = family in DECODERS, examples()
    stock = build(family, "CausalLM" if decodes else "SequenceClassification")
    fast = sped_up(stock)
    with mock.patch.object(products, "product", wraps=products.product) as product:
        loss = loss_of(fast, rows, MICRO_BATCHES)
    assert product.call_count >= 8
    own = stock_language_loss(stock, rows) if decodes else loss_of(stock, rows, MICRO_BATCHES)
    assert_same_function(fast, loss, stock, own)


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("causal-lm", {"strategy": "fsdp"}),
        ("classification", {"strategy": "zero3", "gradient_checkpointing": True}),
        ("sft", {"strategy": "zero3", "lora_rank": 2}),
    ],
)
def test_products_through_onednn_hold_with_sharded_weights(
    onednn, train, monkeypatch, task, changes
):
    options = {"max_steps": 4, "lora_rank": changes.get("lora_rank")}
    forced = {"prefers_onednn": lambda: True, "_SMALLEST_MATRIX": 0}
    with monkeypatch.context() as patch:
        before_the_job(patch, lambda _: mock.patch.multiple(products, **forced))
        run = train(task, 0.3, **options | changes, workers=2)
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    assert_same_run(run, train(task, 0.3, **options))


def test_a_module_that_is_called_twice_draws_twice():
    model, seen = sped_up(build("roberta", "SequenceClassification", dropout=0.5)), []
    model.classifier.dropout.register_forward_hook(lambda _m, _i, out: seen.append(out == 0))
    loss_of(model, examples(), MICRO_BATCHES)
    assert len(seen) == 2
    assert not torch.equal(*seen)


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    factors = dropout_factors(rate, (3, 1), [5, 6], [500_001] * 2, torch.empty(2, 500_001))
    assert (factors == 0).float().mean().item() == pytest.approx(rate, abs=2e-3)
    assert factors.mean().item() == pytest.approx(float(rate < 1), abs=4e-3)
    both_dropped = (factors == 0).all(0).float().mean().item()
    assert both_dropped == pytest.approx(rate**2, abs=3e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_row_cannot_see_the_one_packed_before_it(family):
    model, rows = sped_up(build(family, "CausalLM")).eval(), examples()[:2]
    collate = language_task(model).collate
    before = packer_of(model).hidden_states(collate(rows))
    rows[0]["input_ids"] += 1
    after = packer_of(model).hidden_states(collate(rows))
    assert torch.equal(before[LENGTHS[0] :], after[LENGTHS[0] :])
    assert not torch.allclose(before[: LENGTHS[0]], after[: LENGTHS[0]])


def test_adapters_take_the_fast_path_too():
    stock = add_adapters(Loaded(build("llama", "CausalLM")), ModelChoice(model="m", lora_rank=2))
    for name, parameter in stock.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)
    fast, rows = sped_up(stock), examples()
    loss = loss_of(fast, rows, MICRO_BATCHES)
    assert_same_function(fast, loss, stock, stock_language_loss(stock, rows))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_trained_token_rows_take_the_fast_path_too(monkeypatch, family):
    monkeypatch.setitem(output_layer._CHUNK_LOGITS, "cpu", 1000)
    choice, plan = ModelChoice(model="m", lora_rank=2), WeightPlan(learnt_tokens=[2, 4, 50])
    stock, fast = (add_adapters(Loaded(build(family, "CausalLM")), choice, plan) for _ in range(2))
    speed_up(fast, "cpu")
    assert next_token_loss_of(fast)
    loss, rows = loss_of(fast, examples(), MICRO_BATCHES), examples()
    assert_same_function(fast, loss, stock, stock_language_loss(stock, rows))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("changes", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_decoder_that_looks_ahead_has_no_fast_path(family, changes):
    assert family_of(build(family, "CausalLM", **changes)) is None


def test_bf16_arithmetic_stays_near_the_stock_models():
    stock, rows = build("gemma2", "CausalLM"), examples()
    fast = sped_up(stock)
    with torch.autocast("cpu", torch.bfloat16):
        losses = loss_of(fast, rows, MICRO_BATCHES), stock_language_loss(stock, rows)
    for loss in losses:
        loss.backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-2)
    gradient, expected = fast.lm_head.weight.grad, stock.lm_head.weight.grad
    assert (gradient - expected).norm() < 0.05 * expected.norm()


def test_other_models_take_the_plain_path():
    class Custom(transformers.LlamaForCausalLM):
        pass

    rows, llama = examples(), build("llama", "CausalLM")
    for model in (build("gpt_neox", "CausalLM", hidden_size=32), Custom(llama.config)):
        speed_up(model, "cpu")
        assert (packer_of(model), next_token_loss_of(model)) == (None, None)
        stock = copy.deepcopy(model)
        assert_same_function(
            model, loss_of(model, rows, None), stock, stock_language_loss(stock, rows)
        )


def test_positions_that_stretch_with_the_batch_are_not_packed():
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = build("llama", "CausalLM", rope_parameters=rotary)
    speed_up(model, "cpu")
    assert packer_of(model) is None
