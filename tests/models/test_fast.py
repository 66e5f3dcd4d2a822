"""Every fast path computes the function that the stock model does."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import WeightPlan
from isotrain.engine.feed import to_device
from isotrain.engine.seeds import scrambled
from isotrain.models.building import Loaded, enable_gradient_checkpointing
from isotrain.models.dropout import RowMasks
from isotrain.models.fast import (
    attention,
    next_token_loss_of,
    output_layer,
    pack,
    packer_of,
    products,
    speed_up,
)
from isotrain.models.fast.families import FAMILIES, family_of
from isotrain.models.lora import add_adapters
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.batches import IGNORED, logits_of, pad
from isotrain.workloads.text.tasks.sft import SupervisedFineTuning
from tests.support.families import DECODERS, ENCODERS, build
from tests.support.runs import assert_same_run, before_the_job
from tests.support.tiny import text_tokenizer

LENGTHS = [19, 17, 9, 9, 5, 2, 1]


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


def masks(places=range(len(LENGTHS)), device="cpu"):  # noqa: B008
    return RowMasks(scrambled(5, places), torch.device(device)).applied()


def loss_of(model, rows, device="cpu"):
    """A language model's loss as training takes it, or a stand-in for an encoder's."""
    task = language_task(model)
    if model.config.model_type not in ENCODERS:
        return task.loss(model, to_device(task.collate(rows), torch.device(device)))[0]
    batch = task.pad_inputs(rows)
    if model.config.model_type == "bert":
        batch["token_type_ids"] = pad([row["input_ids"] % 2 for row in rows], 0)
    batch = to_device(batch, torch.device(device))
    losses = -logits_of(model, batch).log_softmax(-1)[..., 0]
    return (losses * batch["attention_mask"] if losses.ndim == 2 else losses).sum()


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


def sped_up(model):
    fast = copy.deepcopy(model)
    speed_up(fast)
    assert packer_of(fast)
    return fast


@pytest.fixture(autouse=True)
def several_groups(monkeypatch):
    monkeypatch.setitem(pack._GROUP_COST, "cpu", 100)


@pytest.mark.parametrize("family", DECODERS)
def test_a_language_models_loss_and_gradients_are_its_own(monkeypatch, family):
    monkeypatch.setitem(output_layer.CHUNK_LOGITS, "cpu", 1000)
    monkeypatch.setitem(output_layer._COLUMNS, "cpu", 40)
    stock, rows = build(family, "CausalLM"), examples()
    fast = sped_up(stock)
    assert next_token_loss_of(fast)
    loss = loss_of(fast, rows)
    assert_same_function(fast, loss, stock, stock_language_loss(stock, rows))
    with torch.no_grad():
        assert loss_of(fast.eval(), rows).item() == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [*[(name, {}) for name in ENCODERS], ("modernbert", {"classifier_pooling": "mean"})],
)
def test_an_encoders_loss_and_gradients_are_its_own(family, changes, head):
    stock = build(family, head, **changes)
    fast = sped_up(stock)
    fast_loss, loss = (loss_of(model, examples()) for model in (fast, stock))
    assert_same_function(fast, fast_loss, stock, loss)


def head_of(family):
    return "CausalLM" if family in DECODERS else "SequenceClassification"


@pytest.mark.parametrize("family", FAMILIES)
def test_spelt_out_attention_is_the_fused_one(family):
    """A rate that rounds to nothing takes dropout's path and drops nothing."""
    fused, spelt_out = (sped_up(build(family, head_of(family), rate)) for rate in (0, 1e-9))
    with masks():
        loss, other = (loss_of(model, examples()) for model in (fused, spelt_out))
    assert_same_function(fused, loss, spelt_out, other)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_is_the_same_packed_and_recomputed_as_on_the_stock_model_row_by_row(family):
    stock, rows = build(family, head_of(family), dropout=0.3), examples()
    packed, total = copy.deepcopy(stock), 0
    enable_gradient_checkpointing(packed)
    speed_up(packed)
    for place, row in enumerate(rows):
        with masks([place]):
            total += loss_of(stock, [row])
    with masks():
        loss = loss_of(packed, rows)
    assert_same_function(packed, loss, stock, total)
    with masks([0, 2, 1, 3, 4, 5, 6]):
        assert loss_of(packed, rows).item() != pytest.approx(total.item())


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize(
    ("family", "head"),
    [*[(name, head_of(name)) for name in FAMILIES], ("bert", "TokenClassification")],
)
def test_a_pass_never_waits_for_its_device_or_leaves_a_tensor_behind(family, head, dropout):
    """A meta tensor has no values to read, and refuses to meet one from another device."""
    model = sped_up(build(family, head, dropout).to("meta"))
    with masks(device="meta"):
        loss = loss_of(model, examples(), "meta")
    loss.backward()
    assert model.get_input_embeddings().weight.grad.is_meta


@pytest.mark.parametrize(
    ("window", "dtype", "key_heads"),
    [(None, torch.bfloat16, 2), (2, torch.bfloat16, 4), (None, torch.float32, 4)],
)
def test_off_the_cpu_keys_are_shared_only_where_a_fused_kernel_can(window, dtype, key_heads):
    states = [torch.empty(1, heads, 9, 8, dtype=dtype, device="meta") for heads in (4, 2, 2)]
    rows, kernel = pack.Pack(np.array([5, 4]), states[0].device), "scaled_dot_product_attention"
    with mock.patch.object(attention, kernel, wraps=getattr(attention, kernel)) as spy:
        attention.packed_attention(
            rows, states, causal=True, scaling=1, window=window, softcap=None, dropout=0
        )
    assert spy.call_args.args[1].shape[1] == key_heads


def test_rows_are_grouped_by_length_as_far_as_that_pays():
    lengths = np.array([200, 190, 60, 55, 50, 5, 4, 3])
    assert pack._group_edges(lengths, 2**21) == [0, 8]
    assert pack._group_edges(lengths, 2**13) == [0, 2, 5, 8]
    assert pack._group_edges(lengths[::-1], 2**13) == [0, 8]


@pytest.mark.parametrize("family", FAMILIES)
def test_products_through_onednn_give_the_models_own_loss_and_gradients(onednn, family):
    decodes, rows = family in DECODERS, examples()
    stock = build(family, "CausalLM" if decodes else "SequenceClassification")
    fast = sped_up(stock)
    with mock.patch.object(products, "product", wraps=products.product) as product:
        loss = loss_of(fast, rows)
    assert product.call_count >= 8
    own = stock_language_loss(stock, rows) if decodes else loss_of(stock, rows)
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
    with masks():
        loss_of(model, examples())
    assert len(seen) == 2
    assert not torch.equal(*seen)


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
    loss = loss_of(fast, rows)
    assert_same_function(fast, loss, stock, stock_language_loss(stock, rows))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_trained_token_rows_take_the_fast_path_too(monkeypatch, family):
    monkeypatch.setitem(output_layer.CHUNK_LOGITS, "cpu", 1000)
    monkeypatch.setitem(output_layer._COLUMNS, "cpu", 40)
    choice, plan = ModelChoice(model="m", lora_rank=2), WeightPlan(learnt_tokens=[2, 4, 50])
    stock, fast = (add_adapters(Loaded(build(family, "CausalLM")), choice, plan) for _ in range(2))
    speed_up(fast)
    assert next_token_loss_of(fast)
    loss, rows = loss_of(fast, examples()), examples()
    assert_same_function(fast, loss, stock, stock_language_loss(stock, rows))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("changes", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_decoder_that_looks_ahead_has_no_fast_path(family, changes):
    assert family_of(build(family, "CausalLM", **changes)) is None


def test_bf16_arithmetic_stays_near_the_stock_models():
    stock, rows = build("gemma2", "CausalLM"), examples()
    fast = sped_up(stock)
    with torch.autocast("cpu", torch.bfloat16):
        losses = loss_of(fast, rows), stock_language_loss(stock, rows)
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
        speed_up(model)
        assert (packer_of(model), next_token_loss_of(model)) == (None, None)
        stock = copy.deepcopy(model)
        assert_same_function(model, loss_of(model, rows), stock, stock_language_loss(stock, rows))


def test_positions_that_stretch_with_the_batch_are_not_packed():
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = build("llama", "CausalLM", rope_parameters=rotary)
    speed_up(model)
    assert packer_of(model) is None
