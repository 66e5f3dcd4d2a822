"""Hugging Face models: fetch, build, adapt and generate."""

MODELING_MODULES = (
    "transformers.modeling_layers",
    "transformers.masking_utils",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
"""The slow part of building any model, which transformers imports only on first use."""
