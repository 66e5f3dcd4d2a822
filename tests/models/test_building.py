import shutil
import sys

import psutil
import pytest
import torch
import transformers

from isotrain import InputError
from isotrain.models.building import Architecture, ready_for_inference, save_pretrained


def architecture_of(folder):
    return Architecture("AutoModelForCausalLM", transformers.AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_model_stored_in_bf16_computes_as_if_loaded_in_fp32(tiny, family):
    folder, tokens = tiny.model(family, dtype=torch.bfloat16), torch.arange(30)[None]
    model = ready_for_inference(architecture_of(folder), folder, torch.device("cpu"), torch.float32)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, atol=1e-6, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stored_weights_stay_in_their_mapped_file(tiny, dtype):
    folder = tiny.model("llama", dtype=dtype)
    model = architecture_of(folder).pretrained(folder).model
    maps = [m for m in psutil.Process().memory_maps(grouped=False) if str(folder) in m.path]
    ranges = [range(*(int(edge, 16) for edge in m.addr.split("-"))) for m in maps]
    assert all(any(p.data_ptr() in mapped for mapped in ranges) for p in model.parameters())


def test_damaged_weights_are_named(tiny, tmp_path):
    folder = shutil.copytree(tiny.model("gpt2"), tmp_path / "model")
    for content in (b"version https://git-lfs", (folder / "model.safetensors").read_bytes()[:-50]):
        (folder / "model.safetensors").write_bytes(content)
        with pytest.raises(InputError, match="Can't load the weights in"):
            architecture_of(folder).pretrained(folder)


def test_saving_does_not_import_deepspeed(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.setattr("accelerate.utils.other.is_deepspeed_available", lambda: True)
    save_pretrained(architecture_of(tiny.model("gpt2")).fresh(), tmp_path)
    assert (tmp_path / "model.safetensors").is_file()


def test_saving_leaves_transformers_as_it_was(tiny, tmp_path):
    from transformers import modeling_utils

    unwrap = modeling_utils.unwrap_model
    save_pretrained(architecture_of(tiny.model("gpt2")).fresh(), tmp_path)
    assert modeling_utils.unwrap_model is unwrap
