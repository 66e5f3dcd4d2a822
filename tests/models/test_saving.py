"""The streaming writer against transformers' own `save_pretrained`, byte for byte."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from isotrain.models import weight_files
from isotrain.models.saving import save_model
from tests.support import variants

FAMILIES = ["llama", "mixtral", "qwen2_moe", "gemma3", "gpt_neox", "mamba"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_saves_as_transformers_does(model, tmp_path, dtype=torch.float32, **settings):
    (tmp_path / "ours").mkdir()
    save_model(model, torch.Tensor.detach, tmp_path / "ours", dtype)
    model.to(dtype).save_pretrained(tmp_path / "stock", **settings)
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "stock")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_tied_renamed_and_fused_weights_are_stored_as_usual(tmp_path, family, dtype):
    base = variants.save_model(tmp_path / "base", family, tie_word_embeddings=family != "mixtral")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert_saves_as_transformers_does(model, tmp_path, dtype)


def test_weights_that_are_joined_in_the_files_are_read_together(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    config = transformers.AutoConfig.for_model("nomic_bert", num_hidden_layers=2, **sizes)
    model = transformers.AutoModel.from_config(config)
    assert_saves_as_transformers_does(model, tmp_path)
    stored = load_file(tmp_path / "ours" / "model.safetensors")
    assert len(stored) < len(model.state_dict())


def test_a_large_model_is_cut_into_the_usual_shards(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 5000)
    monkeypatch.setattr(weight_files, "_CHUNK_ELEMENTS", 100)
    model = transformers.AutoModel.from_pretrained(tiny.model("bert"))
    model.register_buffer("counts", torch.arange(3))
    model.register_buffer("flag", torch.tensor(True))
    assert_saves_as_transformers_does(model, tmp_path, max_shard_size=5000)
    index = json.loads((tmp_path / "ours" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2


def test_weights_that_a_model_needs_in_fp32_stay_in_fp32(tmp_path):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    load = transformers.T5ForConditionalGeneration.from_pretrained
    (tmp_path / "ours").mkdir()
    save_model(load(tmp_path / "base"), torch.Tensor.detach, tmp_path / "ours", torch.float16)
    load(tmp_path / "base", dtype=torch.float16).save_pretrained(tmp_path / "stock")
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "stock")
    stored = load_file(tmp_path / "ours" / "model.safetensors")
    assert {values.dtype for values in stored.values()} == {torch.float16, torch.float32}
