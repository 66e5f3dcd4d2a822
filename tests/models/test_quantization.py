"""--quantize nf4, against NF4 written out here, and against transformers' own 4-bit models."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import isotrain
from isotrain import InputError
from isotrain.config.registry import STRATEGIES
from isotrain.models import quantization
from isotrain.models.quantization import Linear4bit
from tests.support import reference
from tests.support.runs import assert_same_run, flags, largest_difference, rewind
from tests.support.variants import save_model

QLORA = {"lora_rank": 2, "quantize": "nf4"}


def nf4_levels():
    """The QLoRA paper's construction: evenly spaced quantiles of a normal, with an exact zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    quantile = torch.distributions.Normal(0, 1).icdf
    above, below = (quantile(torch.linspace(outermost, 0.5, n).double()) for n in (9, 8))
    return (torch.cat([-below[:-1], above]) / above[0]).float()


def rounded(matrix):
    """Each weight becomes the nearest level, scaled to the largest of its block of 64."""
    levels, blocks = nf4_levels(), []
    for block in matrix.detach().float().flatten().split(64):
        distances = (block[:, None] - levels * block.abs().max()).abs()
        blocks.append(levels[distances.argmin(1)] * block.abs().max())
    return torch.cat(blocks).view(matrix.shape)


def round_blocks(model):
    """Round the matrices in the model's repeated layers, and BERT's pooler."""
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = rounded(layer.weight)
        elif isinstance(layer, Conv1D):
            layer.weight.data = rounded(layer.weight.T).T.contiguous()
    return model


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
@pytest.mark.parametrize("sizes", [(64, 32), (13, 7)])
def test_a_layer_multiplies_by_the_rounded_matrix(kind, sizes, monkeypatch):
    monkeypatch.setattr(quantization, "_CHUNK", 128)
    torch.manual_seed(0)
    plain = kind(*sizes).requires_grad_(False)
    plain.bias.normal_()
    plain.weight.view(-1)[:64] = 0
    layer = Linear4bit(plain, torch.float32)
    plain.weight.data = rounded(plain.weight.T).T if kind is Conv1D else rounded(plain.weight)
    torch.testing.assert_close(layer.weight, plain.weight, atol=1e-6, rtol=0)
    assert torch.equal(Linear4bit(plain, torch.bfloat16).weight, layer.weight.bfloat16())

    inputs = torch.randn(2, 5, layer.in_features, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        outputs = layer(inputs)
    assert sum(tensor.nbytes for tensor in kept) == -(-plain.weight.numel() // 64) * (32 + 4)
    torch.testing.assert_close(outputs, plain(inputs))
    gradients = [torch.autograd.grad(y.square().sum(), inputs) for y in (outputs, plain(inputs))]
    torch.testing.assert_close(*gradients)


def test_a_layer_runs_on_the_meta_device_and_compiles():
    layer = Linear4bit(nn.Linear(64, 8).requires_grad_(False), torch.float32)
    inputs = torch.randn(3, 64, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    gradients = [torch.autograd.grad(f(inputs).square().sum(), inputs) for f in (layer, compiled)]
    torch.testing.assert_close(*gradients)
    blank = inputs.detach().to("meta").requires_grad_()
    layer.to("meta")(blank).sum().backward()
    assert blank.grad.shape == inputs.shape


@pytest.mark.parametrize(
    ("task", "precision"),
    [("sft", "fp32"), ("sft", "bf16"), ("causal-lm", "fp32"), ("classification", "fp32")],
)
def test_qlora_is_lora_on_the_rounded_base_model(train, tiny, tmp_path, task, precision):
    base = tiny.recipe(task)["model"]
    copy = shutil.copytree(base, tmp_path / "rounded")
    kind = transformers.AutoModel if task == "classification" else reference.AUTO_CLASSES[task]
    round_blocks(kind.from_pretrained(base)).save_pretrained(copy)
    options = {"lora_rank": 2, "max_steps": 4, "precision": precision}
    run = train(task, quantize="nf4", **options)
    expected = train(task, model=copy, **options)
    if precision == "fp32":
        assert_same_run(run, expected)
    else:  # A level that differs in its last bit can round to another bf16 value.
        assert run.column("loss") == pytest.approx(expected.column("loss"), abs=5e-3)
        assert largest_difference(run.weights, expected.weights) < 5e-3
        frozen = train(task, quantize="nf4", learning_rate=0, **options).weights
        assert all(torch.equal(w, w.bfloat16().float()) for w in frozen.values())
    assert largest_difference(run.weights, train(task, **options).weights) > 0.02


def test_the_steps_are_those_of_peft_on_a_stock_4_bit_model(train, tiny):
    options = train.options("sft", max_steps=3, lr_scheduler="constant", **QLORA)
    start = train("sft", **QLORA, max_steps=1, learning_rate=0).folder / "adapter"
    run = train("sft", **options)

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        options["model"], quantization_config=settings, device_map="cpu"
    )
    model = peft.PeftModel.from_pretrained(base, start, is_trainable=True).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    data = reference.examples("sft", reference.read_rows(options["train_data"]), tokenizer, None)
    order = reference.RowOrder(len(data), options["global_batch_size"], seed=0)
    optimizer, losses = torch.optim.SGD(model.parameters(), options["learning_rate"]), []
    for step in (1, 2, 3):
        loss = model(**reference.collate([data[row] for row in order.rows_of(step)])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    trained = load_file(run.folder / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(trained, peft.get_peft_model_state_dict(model), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("task", "family", "changes"),
    [
        ("sft", None, {"lora_targets": "q_proj,lm_head"}),
        ("sft", "qwen2_moe", {}),
        ("causal-lm", None, {}),
        ("classification", None, {"lora_targets": "query"}),
    ],
    ids=["llama", "experts", "gpt2", "bert"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_export_is_the_model_that_was_evaluated(train, tiny, tmp_path, task, family, changes):
    data = tiny.data(task, 5)
    options = train.options(task, max_steps=3, eval_data=data, **QLORA, **changes)
    options["model"] = save_model(tmp_path / "base", family) if family else options["model"]
    run = train(task, **options)
    isotrain.export(run, tmp_path / "alone", adapter_only=True)
    isotrain.export(tmp_path / "alone", tmp_path / "merged")
    assert (tmp_path / "merged" / "model.safetensors").read_bytes() == run.model_bytes

    merged, tokenizer = reference.load(task, run.model)
    settings = json.loads((tmp_path / "alone" / "quantization_config.json").read_text())
    adapted = peft.AutoPeftModel.from_pretrained(
        tmp_path / "alone",
        quantization_config=transformers.BitsAndBytesConfig(**settings),
        device_map="cpu",
        **({"num_labels": 3} if task == "classification" else {}),
    )
    rows = reference.examples(task, reference.read_rows(data), tokenizer, merged.config, block=11)
    # In eval mode, on some processors, bitsandbytes repacks its layers for a bf16 kernel.
    for model in (merged, adapted.train()):
        loss = model(**reference.collate(rows)).loss.item()
        assert loss == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_workers_and_strategy_do_not_change_the_model(train, strategy):
    options = {"max_steps": 4, "dropout": 0.3, "lora_dropout": 0.2} | QLORA
    assert_same_run(train("sft", workers=2, strategy=strategy, **options), train("sft", **options))


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero3", marks=pytest.mark.full)])
def test_the_codes_survive_a_gather_in_bf16(train, strategy):
    options = {"max_steps": 2, "precision": "bf16", "gradient_checkpointing": True} | QLORA
    sharded, alone = train("sft", workers=2, strategy=strategy, **options), train("sft", **options)
    assert sharded.column("loss") == pytest.approx(alone.column("loss"), rel=1e-2)


def test_an_exact_run_resumes_on_other_workers_to_the_same_bytes(train, capsys):
    options = train.options("sft", max_steps=4, save_steps=2, exact=True, **QLORA)
    run = train("sft", **options)
    assert "are held in 4 bits" in capsys.readouterr().err
    expected = run.model_bytes
    assert all("lora_" in name for name, _ in run.state(4)[0])
    rewind(run, 2)
    with pytest.raises(InputError, match="--quantize"):
        train("sft", **options | {"quantize": None})
    changes = {"workers": 2, "gradient_checkpointing": True}
    assert train("sft", **options | changes).model_bytes == expected


def test_a_missing_library_is_named_before_any_work(train, monkeypatch):
    monkeypatch.setattr(quantization, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'need bitsandbytes.*pip install "\.\[quantize\]"'):
        train("sft", **QLORA)


def test_settings_from_another_program_are_refused(tmp_path):
    (tmp_path / "quantization_config.json").write_text('{"load_in_8bit": true}')
    with pytest.raises(InputError, match="remove it to merge the adapter into the unquantised"):
        quantization.read_settings(tmp_path)


ON_A_PROCESSOR_WITH_BF16 = """
import sys, kernels

class Pretend:
    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            sys.modules["bitsandbytes.functional"].has_avx512bf16 = lambda: print("asked") or True

sys.meta_path.insert(0, Pretend())
kernels.get_kernel = lambda *_, **__: print("fetched")
"""


@pytest.mark.slow
def test_a_lora_run_keeps_bitsandbytes_from_fetching_a_kernel(train):
    def printed(code, *words):
        command = [sys.executable, "-c", ON_A_PROCESSOR_WITH_BF16 + code, *words]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()

    assert "fetched" in printed("import bitsandbytes")
    options = flags(train.options("sft", lora_rank=2, max_steps=1))
    said = printed("from isotrain.cli.main import main; main()", "train", *options)
    assert "asked" in said
    assert "fetched" not in said
