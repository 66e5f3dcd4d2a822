"""What a model's config says about its kind and its size."""

from typing import Any

# These families number positions from the padding token's id + 1, so they fit fewer tokens.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "luke", "xmod", "data2vec-text")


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
