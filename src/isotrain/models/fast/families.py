"""The model families that have fast paths. Each is tested against the unpatched model."""

from dataclasses import dataclass
from typing import Any

import transformers


@dataclass(frozen=True)
class Family:
    prefix: str
    """The start of its class names, such as "Bert" in BertForTokenClassification."""
    decoder: bool = False
    first_token_from: str | None = None
    """From this module of the last layer on, a classifier needs only each row's first token."""
    padded_after: str | None = None
    """For a classifier that pools all tokens, the module whose output must be padded again."""
    positions_skip_padding: bool = False


_BERT_LAYER = "encoder.layer.{last}.attention.output"

FAMILIES = {
    "bert": Family("Bert", first_token_from=_BERT_LAYER),
    "distilbert": Family("DistilBert", first_token_from="transformer.layer.{last}.sa_layer_norm"),
    "roberta": Family("Roberta", first_token_from=_BERT_LAYER, positions_skip_padding=True),
    "xlm-roberta": Family("XLMRoberta", first_token_from=_BERT_LAYER, positions_skip_padding=True),
    "modernbert": Family("ModernBert", padded_after="final_norm"),
    "gpt2": Family("GPT2", decoder=True),
    "llama": Family("Llama", decoder=True),
    "mistral": Family("Mistral", decoder=True),
    "qwen2": Family("Qwen2", decoder=True),
    "qwen3": Family("Qwen3", decoder=True),
    "gemma": Family("Gemma", decoder=True),
    "gemma2": Family("Gemma2", decoder=True),
    "gemma3_text": Family("Gemma3", decoder=True),
    "gemma3": Family("Gemma3", decoder=True),
}
_DECODER_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_ENCODER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForMaskedLM", "Model")
_UNCHECKED_SETTINGS = (
    "is_decoder",
    "add_cross_attention",
    "chunk_size_feed_forward",
    "use_bidirectional_attention",
)


def family_of(model: Any) -> Family | None:
    """Return None for unlisted classes, subclasses and settings that change the forward pass."""
    family, name = FAMILIES.get(model.config.model_type), type(model).__name__
    if family is None:
        return None
    for config in (model.config, model.config.get_text_config()):
        other_direction = bool(getattr(config, "is_causal", family.decoder)) != family.decoder
        if other_direction or any(getattr(config, key, None) for key in _UNCHECKED_SETTINGS):
            return None
    heads = _DECODER_HEADS if family.decoder else _ENCODER_HEADS
    known = name in [family.prefix + head for head in heads]
    return family if known and type(model) is getattr(transformers, name) else None
