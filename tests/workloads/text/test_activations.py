import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from isotrain.engine.seeds import scrambled
from isotrain.models.dropout import RowMasks
from isotrain.workloads.text.activations import activation_bytes_per_token
from isotrain.workloads.text.images.costs import image_tokens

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


def token_ids(rows, length=LENGTH):
    return {"input_ids": torch.randint(5, 30, (rows, length))}


def kept_by_autograd(model, inputs=token_ids):
    """The bytes that two more rows add to what a forward pass keeps, for each of their tokens."""

    def kept(rows):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**inputs(rows))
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


def kept_in_training(model, inputs):
    """With isotrain's dropout, which keeps no masks."""

    def run(**given):
        rows = len(next(iter(given.values())))
        with RowMasks(scrambled(0, range(rows)), torch.device("cpu")).applied():
            model(**given)

    return kept_by_autograd(run, inputs)


@pytest.mark.parametrize("head", ["", "ForMaskedLM"])
def test_the_estimate_suits_an_encoder_with_any_head(head):
    model = getattr(transformers, f"AutoModel{head}").from_config(build("bert").config).train()
    assert estimate(model) == pytest.approx(kept_in_training(model, token_ids), rel=0.15)


@pytest.mark.parametrize("targets", [2, 8, 14])
def test_the_estimate_suits_an_encoder_decoder(targets):
    config = transformers.T5Config(vocab_size=32, d_model=64, d_kv=16, d_ff=256, num_heads=4)
    model = transformers.T5ForConditionalGeneration(config).train()

    def inputs(rows):
        written = token_ids(rows, targets)["input_ids"]
        return token_ids(rows, LENGTH - targets) | {"decoder_input_ids": written}

    assert estimate(model) == pytest.approx(kept_in_training(model, inputs), rel=0.15)


@pytest.mark.parametrize(
    ("family", "side", "size"),
    [
        ("vit", 60, {"image_size": 60, "patch_size": (4, 60), "hidden_size": 96}),
        ("resnet", 128, {"embedding_size": 8, "hidden_sizes": [32, 64, 128, 256]}),
    ],
)
def test_the_estimate_suits_an_image_model(family, side, size):
    config = transformers.AutoConfig.for_model(family, intermediate_size=384, **size)
    assert image_tokens(config, (side, side)) == LENGTH
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    kept = kept_in_training(model, lambda rows: {"pixel_values": torch.randn(rows, 3, side, side)})
    assert estimate(model) == pytest.approx(kept, rel=0.15)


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
