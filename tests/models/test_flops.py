"""The count from a model's shapes, against torch's count of a real forward and backward pass."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from isotrain.config.recipe import ModelChoice
from isotrain.config.resolved import NO_PLAN, WeightPlan
from isotrain.models.building import Loaded
from isotrain.models.flops import FAMILIES, count_flops
from isotrain.models.quantization import quantize_layers
from isotrain.workloads.text.workload import adapt
from tests.support.families import ENCODERS, GROUPED, build

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "num_key_value_heads": 2}
SETTINGS = {
    "phi3": {"num_key_value_heads": 2},
    "qwen3": {"head_dim": 10},
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 12},
    "qwen3_moe": EXPERTS | GROUPED | {"moe_intermediate_size": 8},
}
# The stock attention computes every score, and then masks those outside a window.
LENGTH = 4


def measured(model, length=LENGTH):
    """torch can't count a CPU's fused attention or grouped experts, so this takes plain ones."""
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.randint(3, 100, (3, length))).logits.sum().backward()
    # Rotary embeddings take one small product for a whole pass.
    counts = counter.get_flop_counts()
    rotary = sum(sum(counts[name].values()) for name in counts if name.endswith("rotary_emb"))
    return counter.get_total_flops() - rotary


def counted(model, task="causal-lm", length=LENGTH):
    return count_flops(model, task).of_rows(np.full(3, length))


def adapted(model, plan=NO_PLAN, **options):
    return adapt(Loaded(model), ModelChoice(model="tiny", **options), plan)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_counted_exactly(family):
    head, task = ("MaskedLM", "masked-lm") if family in ENCODERS else ("CausalLM", "causal-lm")
    model = build(family, head, **SETTINGS.get(family, {}))
    assert counted(model, task) == measured(model)


def test_attention_grows_with_each_rows_own_length_up_to_the_window():
    model = build("gpt2", "CausalLM")
    expected = (measured(model, 30) + measured(model, 7)) / 3
    assert count_flops(model, "causal-lm").of_rows(np.array([30, 7])) == expected
    model = build("gemma2", "CausalLM")  # One of its two layers has a window of 4.
    assert counted(model, length=30) == measured(model, 30) - 3 * 12 * 24 * 30 * (30 - 4)


@pytest.mark.parametrize("frozen", ["mlp", "embed_tokens,layers.0", "embed_tokens,layers"])
def test_frozen_weights_and_the_layers_before_the_first_trained_one_cost_less(frozen):
    model = adapted(build("qwen3", "CausalLM"), freeze=frozen)
    assert counted(model) == measured(model) < counted(build("qwen3", "CausalLM"))


def test_lora_is_counted_alike_with_and_without_quantisation():
    model = adapted(build("llama", "CausalLM", num_hidden_layers=12), lora_rank=2)
    # The first layer's input needs no gradient, which the count leaves in.
    spare = 3 * LENGTH * 2 * 24 * (24 + 12 + 12 + 3 * 2)
    assert counted(model) == measured(model) + spare
    expected = counted(model)
    quantize_layers(model, torch.float32)
    assert any(p.dtype == torch.uint8 for p in model.parameters())
    assert counted(model) == expected


def test_a_classifiers_head_is_not_counted_for_every_token():
    model = build("bert", "SequenceClassification")
    head = 3 * 6 * (24 * 24 + 24 * 2)
    assert counted(model, "classification") == measured(model) - head


def test_there_is_no_count_where_it_would_be_wrong():
    assert count_flops(build("albert", "MaskedLM"), "masked-lm") is None  # It reuses one layer.
    assert count_flops(build("llama", "CausalLM"), "dpo") is None
    new_tokens = adapted(build("llama", "CausalLM"), WeightPlan(learnt_tokens=[7]), lora_rank=2)
    assert count_flops(new_tokens, "sft") is None
