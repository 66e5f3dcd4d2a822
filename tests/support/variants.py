"""Tiny language models of the less usual kinds, and checks that their exports are what trained."""

import peft
import pytest
import torch
import transformers

from tests.support import reference
from tests.support.tiny import POSITIONS, text_tokenizer

END, TURN = 0, 3
_SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZE |= {"num_key_value_heads": 1, "intermediate_size": 24, "head_dim": 8}
_SIZE |= {"max_position_embeddings": POSITIONS, "initializer_range": 0.2}
_SIZE |= {"bos_token_id": 1, "eos_token_id": END, "pad_token_id": None}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_SETTINGS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 8, "num_hidden_layers": 3},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba": {"state_size": 4},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def save_model(folder, family="llama", edit=None, **changes):
    """`edit(model)` may change the weights before they are saved."""
    tokenizer = text_tokenizer(start_token=True)
    settings = _SIZE | {"vocab_size": len(tokenizer)} | _SETTINGS.get(family, {}) | changes
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def blank_end_token(model):
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[END] = 0


def trained_names(run):
    return {name for name, _ in run.state(run.saved_steps[-1])[0]}


def assert_exports_are_the_trained_model(run, data):
    """Stock transformers and peft must give the run's last evaluation loss, and equal logits."""
    models = [transformers.AutoModelForCausalLM.from_pretrained(run.model)]
    if (run.folder / "adapter").exists():
        adapter = run.folder / "adapter"
        models.append(peft.AutoPeftModel.from_pretrained(adapter))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    batch = reference.collate(reference.examples("sft", reference.read_rows(data), tokenizer, None))
    outputs = [model.eval()(**batch) for model in models]
    for output in outputs:
        assert output.loss.item() == pytest.approx(run.column("eval_loss")[-1], abs=1e-4)
        torch.testing.assert_close(output.logits, outputs[0].logits, atol=1e-4, rtol=1e-4)
