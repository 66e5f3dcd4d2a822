import shutil
import sys

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

import isotrain
from isotrain import InputError
from isotrain.models.building import Architecture, ready_for_inference
from isotrain.models.saving import save_model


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


def test_prediction_keeps_in_fp32_what_transformers_does(tiny, monkeypatch):
    folder, strict = tiny.model("llama"), "_keep_in_fp32_modules_strict"
    monkeypatch.setattr(transformers.LlamaForCausalLM, strict, ["input_layernorm"])
    model = ready_for_inference(
        architecture_of(folder), folder, torch.device("cpu"), torch.bfloat16
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    types = [[weight.dtype for weight in each.parameters()] for each in (model, stock)]
    assert types[0] == types[1]
    assert set(types[0]) == {torch.float32, torch.bfloat16}


def test_a_converted_bin_file_stores_a_tied_weight_once(tiny, tmp_path):
    folder = shutil.copytree(tiny.model("gpt2"), tmp_path / "model")
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    isotrain.export(folder, tmp_path / "half", dtype="bf16")
    assert weights.keys() - load_file(tmp_path / "half/model.safetensors").keys() == {
        "lm_head.weight"
    }


def test_damaged_weights_are_named(tiny, tmp_path):
    folder = shutil.copytree(tiny.model("gpt2"), tmp_path / "model")
    for content in (b"version https://git-lfs", (folder / "model.safetensors").read_bytes()[:-50]):
        (folder / "model.safetensors").write_bytes(content)
        with pytest.raises(InputError, match="Can't load the weights in"):
            architecture_of(folder).pretrained(folder)


def test_saving_does_not_import_deepspeed(tiny, tmp_path, monkeypatch):
    folder = tiny.model("gpt2")
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.setattr("accelerate.utils.other.is_deepspeed_available", lambda: True)
    model = architecture_of(folder).pretrained(folder).model
    save_model(model, lambda parameter: parameter, tmp_path)
    assert (tmp_path / "model.safetensors").is_file()
