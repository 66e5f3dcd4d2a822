"""No weight is copied or drawn until it is used, and the values are those of transformers."""

import weakref
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import isotrain
from isotrain.config.recipe import Optimization
from isotrain.config.resolved import NO_PLAN
from isotrain.models import lazy_weights
from isotrain.models.building import Architecture
from isotrain.models.deferred import Deferred, values_of
from isotrain.models.saving import save_model
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.objective import Objective
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workloads.text.workload import load
from tests.strategies.harness import join, on_workers

SIZES = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 1}


def architecture(model_type, head="CausalLM"):
    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    return Architecture(f"AutoModelFor{head}", config)


def store(form, folder):
    """Save a model in `folder`, and return which of its weights can't be used as stored."""
    model = architecture("mixtral" if "experts" in form else "llama").fresh()
    model.to(torch.float32 if form == "mixed" else torch.bfloat16).save_pretrained(folder)
    file = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if form == "mixed":
        save_file({n: t if "norm" in n else t.half() for n, t in stored.items()}, file)
        return lambda name: "norm" not in name
    if "bin" in form:
        file.unlink()
        torch.save(stored, folder / "pytorch_model.bin")
        return lambda name: True
    return lambda name: "experts" in name


@pytest.mark.parametrize("form", ["bin", "mixed", "experts", "experts in a bin"])
def test_loading_copies_nothing_and_gives_the_stored_values(tmp_path, form):
    converted = store(form, tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    model = Architecture("AutoModelForCausalLM", config).pretrained(tmp_path).model
    for name, parameter in model.named_parameters():
        assert isinstance(parameter, Deferred) == converted(name)
        # torch can resize only memory that is its own, and not a mapped file's.
        assert converted(name) or not parameter.untyped_storage().resizable()
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(model.float().state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["bin", "experts"])
def test_adding_merging_and_saving_adapters_keeps_no_copy(tmp_path, form):
    from peft import LoraConfig, get_peft_model

    from isotrain.models.lora import merge_adapters

    def adapted(model):
        torch.manual_seed(0)
        experts = ["experts.down_proj"] if form == "experts" else None
        config = LoraConfig(
            target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False
        )
        return get_peft_model(model, config)

    store(form, base := tmp_path / "base")
    load_stock = transformers.AutoModelForCausalLM.from_pretrained
    config = transformers.AutoConfig.from_pretrained(base)
    model = Architecture("AutoModelForCausalLM", config).pretrained(base).model
    deferred = [weight for weight in model.parameters() if isinstance(weight, Deferred)]
    with torch.no_grad():
        save_model(*merge_adapters(adapted(model), values_of), tmp_path)
    assert {type(weight) for weight in deferred} == {Deferred}
    expected = adapted(load_stock(base, dtype=model.dtype)).float().merge_and_unload().state_dict()
    torch.testing.assert_close(load_stock(tmp_path).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        ("gpt2", "CausalLM"),  # A parent draws some of its children again, with a smaller spread.
        ("bert", "MaskedLM"),  # Tied tables with a blank row, and a tied bias.
        ("modernbert", "SequenceClassification"),
        ("gemma", "CausalLM"),  # Its norms start at 0.
        ("mixtral", "CausalLM"),
        ("rwkv", "CausalLM"),  # Some of its weights can't be drawn alone.
    ],
)
def test_drawn_weights_follow_the_models_own_scheme(model_type, head):
    torch.manual_seed(0)
    drawn, stock = (
        dict(model.named_parameters())
        for model in (
            architecture(model_type, head).from_seed(0),
            architecture(model_type, head).fresh(),
        )
    )
    assert list(drawn) == list(stock)
    for name, expected in stock.items():
        weight, spread = drawn[name], expected.std(correction=0)
        five_errors = 5 * spread * (2 / expected.numel()) ** 0.5
        assert abs(weight.mean() - expected.mean()) <= five_errors, name
        assert abs(weight.std(correction=0) - spread) <= five_errors, name
        assert torch.equal(weight == 0, expected == 0), name


def test_each_weight_has_its_own_draw_whatever_the_order_of_use():
    forwards, backwards, other = (architecture("llama").from_seed(seed) for seed in (1, 1, 2))
    generator = torch.get_rng_state()
    firsts = [p.flatten()[0].item() for p in forwards.parameters() if p.ndim == 2]
    lasts = [p.flatten()[0].item() for p in reversed(list(backwards.parameters())) if p.ndim == 2]
    others = [p.flatten()[0].item() for p in other.parameters() if p.ndim == 2]
    assert firsts == lasts[::-1]
    assert len({*firsts, *others}) == 2 * len(firsts)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_run_without_the_plan_draws_as_transformers_does():
    """Its frozen weights are in no checkpoint."""
    torch.manual_seed(0)
    model = load(architecture("llama"), None, NO_PLAN, seed=0).model
    torch.manual_seed(0)
    expected = transformers.AutoModelForCausalLM.from_config(architecture("llama").config)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_sharding_workers_get_the_same_weights_with_one_block_whole_at_a_time(pool, strategy):
    def shard():
        storages, most = weakref.WeakSet(), [0]

        def note(tensor):
            storages.add(tensor.untyped_storage())
            most[0] = max(most[0], sum(storage.nbytes() for storage in storages))
            return tensor

        class WatchedSetup(Setup):
            def materialize(self, parameter):
                super().materialize(parameter)
                note(parameter)

        def build():
            return Objective(architecture("llama").from_seed(5), None, None)

        setup = WatchedSetup(build, UpdateRule(Optimization()), torch.device("cpu"))
        draw = lazy_weights._initialise
        with (
            patch.object(lazy_weights, "_initialise", lambda *given: note(draw(*given))),
            closing(strategy_class(strategy)(setup)) as opened,
        ):
            return most[0], join(opened.state())[0]

    most_bytes, tensors = on_workers(pool, 2, shard)
    model = architecture("llama").from_seed(5)
    expected = {(name, "weight"): p.detach().flatten() for name, p in model.named_parameters()}
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    outside_blocks = 2 * 200 * 32 + 32  # The largest unit, at a third of the model.
    assert 0 < most_bytes <= 4 * outside_blocks


@pytest.mark.slow
def test_an_export_from_scratch_has_the_frozen_weights_that_training_used(train, tiny):
    options = {"from_scratch": True, "freeze": ["mlp"], "eval_data": tiny.data("sft")}
    run = train("sft", **options, max_steps=2, workers=2, strategy="fsdp")
    scores = isotrain.evaluate(run.model, tiny.data("sft"), device="cpu")
    assert scores["loss"] == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)
    assert run.record["weight_plan"]["seed_per_weight"]
