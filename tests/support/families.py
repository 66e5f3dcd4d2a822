"""Tiny models of many families, with every dropout rate set alike."""

import torch
import transformers

from isotrain.models.fast.families import FAMILIES
from tests.support.variants import VISION

SIZE = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 101}
SIZE |= {"max_position_embeddings": 32, "initializer_range": 0.2, "intermediate_size": 20}
SIZE |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 6}
WINDOWED = GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "distilbert": {"hidden_dim": 20},
    "modernbert": {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
    "llama": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": WINDOWED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.05},
    "gemma3_text": WINDOWED | {"final_logit_softcapping": 2.0},
    "gemma3": WINDOWED | {"final_logit_softcapping": 2.0},
    "albert": {"embedding_size": 8},
    "electra": {"embedding_size": 8},
    "opt": {"ffn_dim": 20, "word_embed_proj_dim": 24},
    "gpt_neox": {"hidden_size": 32},
    "t5": {"d_ff": 20, "d_kv": 6, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4}
    | {"encoder_ffn_dim": 20, "decoder_ffn_dim": 20},
    "mixtral": GROUPED | {"num_local_experts": 3},
    "xlnet": {"d_inner": 20, "d_head": 6},
}
DECODERS = [name for name, family in FAMILIES.items() if family.decoder]
ENCODERS = [name for name in FAMILIES if name not in DECODERS]


def build(family, head, dropout=0.0, **changes):
    settings = SIZE | SETTINGS.get(family, {}) | changes
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4}
    if family == "xlnet":
        del settings["max_position_embeddings"]
    config = transformers.AutoConfig.for_model(family, **settings)
    for name in config.get_text_config().to_dict():
        if name.endswith(("dropout", "dropout_prob", "pdrop", "dropout_rate")):
            setattr(config.get_text_config(), name, dropout)
    torch.manual_seed(0)
    return (
        getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
        .from_config(config)
        .train()
    )
