"""Estimate, from a transformers model's config, what a token costs in memory during a pass.

The counts are of the tensors that autograd keeps for the backward pass in a standard transformer
layer. Dropout keeps no mask. The model is not run, so it may be sharded or have no weights.
"""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from isotrain.models.fast.families import FAMILIES
from isotrain.models.fast.norms import PLAIN_NORMS
from isotrain.workloads.text.images.costs import (
    classifies_images,
    is_plain_transformer,
    traced_token_bytes,
    vision_config,
)

_LAYER = re.compile(r".*?\.\d+\.")
_GATED = re.compile(r"\.(gate_proj|gate_up_proj|w3|wi_1|Wi)\b")
_INNER_SIZES = ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", "d_ff", "encoder_ffn_dim")
_ATTENTION_RATES = (
    "attention_dropout",
    "attention_probs_dropout_prob",
    "attn_pdrop",
    "dropout_rate",
)
_SPELT_OUT = ("NewGELUActivation", "FastGELUActivation")
"""transformers computes these in several operations, and each keeps its input."""
_FP32 = 4
_MASKED_SHARE = 0.15
"""On the fast path, a masked language model has logits only for this share of its tokens."""


@dataclass(frozen=True)
class _Layer:
    """The sizes, in values for each token, and the kind of a model's layers."""

    hidden: int
    heads: int
    queries: int
    keys: int
    inner: int
    experts: int
    """The number of routed experts that a token visits."""
    gated: bool
    rms_norms: int
    """The values that pass through RMS norms. It is 0 for a model with layer norms."""
    attention_dropout: bool
    soft_capped: bool


def activation_bytes_per_token(
    model: nn.Module, *, row_length: int, precision: str, gradient_checkpointing: bool, packed: bool
) -> int:
    """The peak bytes of a training pass for each of its tokens, in rows of `row_length` tokens.

    `packed` says that the model runs on the fast path, where the full logits never exist.
    """
    stock: Any = model
    if classifies_images(stock.config) and not is_plain_transformer(stock.config):
        return traced_token_bytes(stock.config)
    config = _layer_config(stock.config)
    layers = _first(config, "num_hidden_layers", "num_layers") or 1
    if config.is_encoder_decoder:  # A token passes through only one of the two stacks.
        layers = max(layers, _first(config, "num_decoder_layers", "decoder_layers"))
    layer, width = _describe(model, config, layers), 2 if precision == "bf16" else _FP32
    fused = packed and any(type(each).__name__ in PLAIN_NORMS for each in model.modules())
    kept = _kept_bytes(layer, width, _trains_layers(model), fused)
    kept += _adapter_bytes(model, width) // layers
    if not packed and any(type(each).__name__ in _SPELT_OUT for each in model.modules()):
        kept += 3 * layer.inner * _FP32
    scores = layer.heads * row_length * _score_bytes(layer, width)
    # While a layer is differentiated, the gradients of its widest values exist too.
    working = max(2 * layer.inner * width, scores) + 4 * layer.hidden * _FP32

    depth: float = max(1, layers - _frozen_layers(model))
    if packed and depth > 1 and _classifies_by_first_token(stock):
        depth -= 0.8  # The last layer needs only the other tokens' keys and values.
    if gradient_checkpointing:
        body = depth * layer.hidden * _FP32 + kept + scores
    else:
        body = depth * (kept + scores)
    ends = 4 * layer.hidden * _FP32
    if stock.get_output_embeddings() is not None:
        share = 1 if not packed else _MASKED_SHARE * _has_head(stock, "ForMaskedLM")
        # The log-probabilities, their gradient and the logits' gradient.
        working = max(working, int(share * 3 * _FP32 * config.vocab_size))
    return int(body + ends + working)


def rough_weight_count(config: Any) -> int:
    """The weights of a standard transformer with this config. No model is built, so it is quick."""
    config = _layer_config(config)
    hidden = _first(config, "hidden_size", "d_model")
    inner = _first(config, *_INNER_SIZES) or 4 * hidden
    if experts := _first(config, "num_local_experts", "num_experts", "n_routed_experts"):
        inner += experts * (_first(config, "moe_intermediate_size") or inner)
    layers = _first(config, "num_hidden_layers", "num_layers")
    return hidden * (layers * (4 * hidden + 3 * inner) + 2 * _first(config, "vocab_size"))


def _layer_config(config: Any) -> Any:
    """Where layers differ, as Gemma 4's do, the first stands for all. Only it can be asked."""
    config = vision_config(config) if classifies_images(config) else config.get_text_config()
    return config.per_layer_config[0] if config.is_heterogeneous else config


def _kept_bytes(layer: _Layer, width: int, trained: bool, fused_norms: bool) -> int:
    """What one layer keeps, apart from attention scores. `width` is the bytes of a product."""
    # transformers spells an RMS norm out, and it then keeps its output too if its gain is trained.
    norms = layer.rms_norms * (2 if trained and not fused_norms else 1) or 2 * layer.hidden
    keys = layer.queries if layer.attention_dropout or layer.soft_capped else layer.keys
    attention = 2 * layer.queries + 2 * keys
    inner = layer.inner * (3 if layer.gated else 1) + 2 * layer.experts * layer.hidden
    inputs = _input_values(layer, width) if trained else 0
    return norms * _FP32 + (attention + inner + inputs) * width


def _input_values(layer: _Layer, width: int) -> int:
    """A trained linear layer keeps its input. Under autocast, each keeps a copy of its own."""
    readers = 2 if width == _FP32 else 4 + layer.gated
    return readers * layer.hidden + layer.inner


def _score_bytes(layer: _Layer, width: int) -> int:
    """The bytes for a head and a pair of tokens. A fused kernel keeps none, and has no dropout."""
    if layer.attention_dropout:
        return _FP32 * (1 + layer.soft_capped) + width
    return 2 * _FP32 if layer.soft_capped else 0


def _adapter_bytes(model: nn.Module, width: int) -> int:
    """What all of a model's LoRA adapters keep."""
    total, shared = 0, set()
    for name, module in model.named_modules():
        for down in getattr(module, "lora_A", {}).values():
            total += down.out_features * width
            drops = any(isinstance(each, nn.Dropout) for each in module.lora_dropout.values())
            # Sibling layers of one input size, such as query, key and value, read one tensor.
            source = name.rpartition(".")[0], down.in_features
            if drops or width != _FP32 or source not in shared:
                total += down.in_features * width
            shared.add(source)
    return total


def _describe(model: nn.Module, config: Any, layers: int) -> _Layer:
    hidden = _first(config, "hidden_size", "d_model") or 1024
    heads = _first(config, "num_attention_heads") or 1
    head_size = _first(config, "head_dim", "d_kv") or hidden // heads
    key_heads = _first(config, "num_key_value_heads") or heads
    inner = _first(config, *_INNER_SIZES) or 4 * hidden
    if experts := _first(config, "num_experts_per_tok"):
        inner = experts * (_first(config, "moe_intermediate_size") or inner)
        inner += _first(config, "shared_expert_intermediate_size")
    rms_norms = 0
    for name, module in model.named_modules():
        if type(module).__name__.endswith("RMSNorm") and _LAYER.match(name):
            by_head = {"q_norm": heads * head_size, "k_norm": key_heads * head_size}
            rms_norms += by_head.get(name.rpartition(".")[2], hidden)
    if config.model_type.endswith("t5"):  # Its "layer norms" are RMS norms.
        rms_norms = 3 * hidden * layers
    return _Layer(
        hidden=hidden,
        heads=heads,
        queries=heads * head_size,
        keys=key_heads * head_size,
        inner=inner,
        experts=experts,
        gated=any(_GATED.search(name) for name, _ in model.named_parameters()),
        rms_norms=rms_norms // layers,
        attention_dropout=any(getattr(config, name, 0) for name in _ATTENTION_RATES),
        soft_capped=bool(getattr(config, "attn_logit_softcapping", None)),
    )


def _first(config: Any, *names: str) -> int:
    """The first of these settings that the config has as a positive integer, or else 0."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def _classifies_by_first_token(model: Any) -> bool:
    family = FAMILIES.get(model.config.model_type)
    classifies = _has_head(model, "ForSequenceClassification")
    return bool(classifies and family and family.first_token_from)


def _has_head(model: nn.Module, kind: str) -> bool:
    """peft's wrapper may be around the model."""
    return any(type(module).__name__.endswith(kind) for module in model.modules())


def _trains_layers(model: nn.Module) -> bool:
    """Whether the layers' own weights are trained, and not only adapters or a head."""
    names = (name for name, p in model.named_parameters() if p.requires_grad)
    return any(_LAYER.match(name) and "lora_" not in name for name in names)


def _frozen_layers(model: nn.Module) -> int:
    """The layers below the lowest trained weight. They keep nothing."""
    passed: set[str] = set()
    for name, parameter in model.named_parameters():
        layer = found[0] if (found := _LAYER.match(name)) else None
        if parameter.requires_grad:
            return len(passed - {layer})
        if layer:
            passed.add(layer)
    return 0
