import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from isotrain.workloads.text.activations import activation_bytes_per_token

LENGTH = 16
FAMILIES = {
    "bert": {},
    "gpt2": {},
    "gpt_neox": {},
    "llama": {"num_key_value_heads": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16},
}


def build(family, vocabulary=32):
    size = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=12, vocab_size=vocabulary, **size, **FAMILIES[family]
    )
    head = "SequenceClassification" if family == "bert" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def estimate(model, **changes):
    settings = {"precision": "fp32", "gradient_checkpointing": False, "packed": False} | changes
    return activation_bytes_per_token(model, row_length=LENGTH, **settings)


def kept_by_autograd(model):
    """The bytes that two more rows add to what a forward pass keeps, for each of their tokens."""

    def kept(rows):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(input_ids=torch.randint(5, 30, (rows, LENGTH)))
        return sum(storages.values())

    return (kept(4) - kept(2)) / (2 * LENGTH)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_estimate_is_near_what_autograd_keeps(family, lora):
    model = build(family)
    if lora:
        config = LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
        model = get_peft_model(model, config)
    assert estimate(model) == pytest.approx(kept_by_autograd(model), rel=0.15)


def test_frozen_lower_layers_keep_nothing():
    model = build("llama")
    for module in (model.model.embed_tokens, *model.model.layers[:4]):
        module.requires_grad_(False)
    assert estimate(model) == pytest.approx(kept_by_autograd(model), rel=0.15)


def test_only_the_plain_path_pays_for_the_logits_of_every_token():
    with torch.device("meta"):
        small, large = build("llama"), build("llama", vocabulary=100_000)
    assert estimate(large, packed=True) == estimate(small, packed=True)
    assert estimate(large) > estimate(small) + 2 * 4 * 100_000
