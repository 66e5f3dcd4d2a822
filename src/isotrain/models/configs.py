"""What a model's config says about its kind and its size."""

from importlib.util import find_spec
from typing import Any

from isotrain.models.remote_code import model_code_of

# These families number positions from the padding token's id + 1, so they fit fewer tokens.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "luke", "xmod", "data2vec-text")
_MODEL_TYPES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
}
_LOCAL_EXPERTS = (None, "auto", "eager", "batched_mm", "grouped_mm")


def has_class(config: Any, auto_class: str) -> bool:
    """Whether `auto_class` can build the model. Remote code gets no head from its model_type."""
    from transformers.models.auto import modeling_auto

    if code := model_code_of(config):
        return auto_class in code.model_classes
    return config.model_type in getattr(modeling_auto, _MODEL_TYPES[auto_class])


def drop_hub_kernels(config: Any) -> None:
    """A config can name kernels that transformers would fetch from the hub, and import.

    They don't change what the model computes, so its default ones are used in their place.
    """
    # The names are private, but these settings have no others.
    attention = str(getattr(config, "_attn_implementation", None))
    if "/" in attention or ("flash" in attention and not find_spec("flash_attn")):
        config._attn_implementation = None
    if getattr(config, "_experts_implementation", None) not in _LOCAL_EXPERTS:
        config._experts_implementation = None
    for name in getattr(config, "sub_configs", ()):
        drop_hub_kernels(getattr(config, name, None))


def narrowness(config: Any) -> float:
    """Learning rates are scaled from those for a hidden size of 768, up for narrower models."""
    return float(768 / getattr(config.get_text_config(), "hidden_size", 768))


def is_language_model(config: Any) -> bool:
    """Whether the model was saved as a language model."""
    return any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or [])


def position_limit(config: Any) -> int | None:
    """The most tokens that a model can take, if it has a limit."""
    config = config.get_text_config()
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is None or limit < 1:
        return None
    if any(family in config.model_type for family in _OFFSET_POSITIONS):
        return limit - int(config.pad_token_id or 0) - 1
    return limit
