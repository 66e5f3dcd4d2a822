"""`isotrain export`: the weights' type, the adapter by itself, and the memory that it takes."""

import shutil
import subprocess
import sys

import fsspec
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import isotrain
from isotrain import InputError
from isotrain.models import weight_files
from isotrain.runs.storage import Folder
from tests.support import reference
from tests.support.runs import Run, invoke
from tests.support.tiny import make_rows, write_rows
from tests.support.variants import save_model

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    options = tiny.recipe("sft") | {"lora_rank": 2, "max_steps": 2, "output_dir": folder}
    return Run(folder, isotrain.train(**options))


def assert_rounded(path, exact, dtype):
    written = load_file(path)
    assert written.keys() == exact.keys()
    for name, values in written.items():
        assert values.dtype == dtype
        assert torch.equal(values, exact[name].to(dtype))


@pytest.mark.parametrize(
    ("part", "name"), [("", "bf16"), ("", "fp16"), ("model", "bf16"), ("adapter", "fp16")]
)
def test_a_dtype_rounds_the_merged_weights_once(lora, tmp_path, part, name):
    said = invoke("export", lora.folder / part, "--output", tmp_path / "out", "--dtype", name)
    assert said.exit_code == 0
    assert_rounded(tmp_path / "out" / "model.safetensors", lora.weights, TYPES[name])
    assert reference.load("sft", tmp_path / "out")[0].dtype == TYPES[name]


def test_a_plain_model_is_copied_unless_a_dtype_is_given(tiny, tmp_path):
    base = shutil.copytree(tiny.model("llama", dtype=torch.bfloat16), tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    isotrain.export(base, tmp_path / "copy")
    assert_rounded(tmp_path / "copy" / "model.safetensors", weights, torch.bfloat16)
    (base / "model.safetensors").unlink()
    torch.save(weights, base / "pytorch_model.bin")
    isotrain.export(base, tmp_path / "wide", dtype="fp32")
    assert_rounded(tmp_path / "wide" / "model.safetensors", weights, torch.float32)
    assert not (tmp_path / "wide" / "pytorch_model.bin").exists()
    assert reference.load("sft", tmp_path / "wide")[0].dtype == torch.float32


def test_a_weight_too_large_for_fp16_is_refused(train, tmp_path):
    def enlarge(model):
        model.model.embed_tokens.weight[2, 0] = -70000

    run = train("sft", model=save_model(tmp_path / "base", edit=enlarge), max_steps=1)
    for source in (run, run.model):
        with pytest.raises(InputError, match=r"embed_tokens.weight holds -70,000.*--dtype bf16"):
            isotrain.export(source, tmp_path / "out" / "model", dtype="fp16")
        assert not list((tmp_path / "out").iterdir())


def test_a_sharded_export_is_the_same_model(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 5000)
    isotrain.export(lora, tmp_path / "shards")
    assert len(list((tmp_path / "shards").glob("model-*.safetensors"))) > 2
    monkeypatch.undo()
    isotrain.export(tmp_path / "shards", tmp_path / "joined", dtype="fp32")
    assert (tmp_path / "joined" / "model.safetensors").read_bytes() == lora.model_bytes
    tokens = torch.arange(9)[None]
    sharded, whole = (reference.load("sft", f)[0] for f in (tmp_path / "shards", lora.model))
    torch.testing.assert_close(sharded(tokens).logits, whole(tokens).logits)


@pytest.mark.parametrize(
    "changes",
    [{}, {"from_scratch": True}, {"from_scratch": True, "freeze": "layers.0"}],
    ids=["full", "from-scratch", "frozen-from-scratch"],
)
def test_experts_are_exported_under_their_stored_names(train, tiny, tmp_path, changes):
    base, data = save_model(tmp_path / "base", "mixtral"), tiny.data("sft", 5)
    run = train("sft", model=base, max_steps=1, eval_data=data, **changes)
    assert run.weights.keys() == load_file(base / "model.safetensors").keys()
    model, tokenizer = reference.load("sft", run.model)
    batch = reference.collate(reference.examples("sft", reference.read_rows(data), tokenizer, None))
    assert model(**batch).loss.item() == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)
    isotrain.export(run, tmp_path / "again")
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == run.model_bytes


@pytest.mark.parametrize("task", ["sft", "classification", "token-classification", "regression"])
def test_peft_loads_the_adapter_with_its_head_and_added_tokens(train, tmp_path, task):
    rows = make_rows(task, 9)
    for row in rows:
        if "tokens" in row:
            row["tokens"][0] = "<new>"
        else:
            row["prompt" if task == "sft" else "text"] += "<new>"
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run = train(task, train_data=data, lora_rank=2, add_tokens="<new>", max_steps=3)
    said = invoke("export", run.folder, "--output", tmp_path / "out", "--adapter-only")
    assert said.stdout.startswith("The adapter is in")
    assert [path.name for path in (tmp_path / "out").glob("*.safetensors")] == [
        "adapter_model.safetensors"
    ]

    merged, _ = reference.load(task, run.model)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    labels = {"id2label": config.id2label, "label2id": config.label2id} if task != "sft" else {}
    adapted = peft.AutoPeftModel.from_pretrained(tmp_path / "out", **labels)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs = tokenizer("w1<new> w2", return_tensors="pt")
    assert len(tokenizer) - 1 in inputs["input_ids"]
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("part", ["", "checkpoints/step-2", "adapter"])
def test_the_adapter_comes_from_any_part_of_a_run_in_any_dtype(lora, tmp_path, part):
    trained = load_file(lora.folder / "adapter" / "adapter_model.safetensors")
    for name in (None, "bf16"):
        out = tmp_path / str(name)
        isotrain.export(lora.folder / part, out, adapter_only=True, dtype=name)
        assert_rounded(out / "adapter_model.safetensors", trained, TYPES[name or "fp32"])
        assert {p.name for p in out.iterdir()} == {p.name for p in lora.folder.glob("adapter/*")}


def test_a_run_at_a_url_without_its_checkpoint_gives_its_adapter(lora, tmp_path, capsys):
    url = f"memory://{tmp_path.name}"
    Folder.at(url).upload(lora.folder)
    Folder.at(url).remove("checkpoints")
    isotrain.export(url, tmp_path / "out", adapter_only=True)
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert "adapter is copied" in capsys.readouterr().err
    trained = load_file(lora.folder / "adapter" / "adapter_model.safetensors")
    assert_rounded(tmp_path / "out" / "adapter_model.safetensors", trained, torch.float32)


def test_adapter_only_needs_an_adapter(train, lora, tmp_path):
    run = train("sft", max_steps=1)
    for source in (run, run.checkpoint(1)):
        with pytest.raises(InputError, match=r"without --lora-rank.*Drop --adapter-only"):
            isotrain.export(source, tmp_path / "out", adapter_only=True)
    with pytest.raises(InputError, match="is a whole model, and not an adapter"):
        isotrain.export(lora.model, tmp_path / "out", adapter_only=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        peft.LoraConfig(target_modules=["c_attn"], modules_to_save=["ln_f", "wpe"]),
        peft.LoraConfig(target_modules=["c_attn"], bias="all"),
        peft.LoraConfig(target_modules=["c_attn"], lora_bias=True, trainable_token_indices=[3]),
        peft.LoraConfig(target_modules=["c_attn"], r=2, init_lora_weights="pissa"),
        peft.IA3Config(target_modules=["c_attn", "c_fc"], feedforward_modules=["c_fc"]),
    ],
    ids=["whole-modules", "all-biases", "biases-and-rows", "pissa", "ia3"],
)
def test_an_adapter_from_elsewhere_merges_into_a_bf16_base_in_fp32(tiny, tmp_path, settings):
    base = tiny.model("gpt2", dtype=torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = peft.get_peft_model(model, settings)
    for parameter in (p for p in adapted.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    merged, _ = reference.load("sft", isotrain.export(tmp_path / "adapter", tmp_path / "merged"))
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(merged.state_dict(), expected, atol=1e-5, rtol=0)


MEASURE = """
import sys, isotrain
from benchmarks.export_memory import anonymous_memory

small, large, out = sys.argv[1:]
isotrain.export(small, out + "-small", quiet=True)  # Imports whatever an export needs.
with anonymous_memory() as used:
    isotrain.export(large, out, quiet=True)
print(used.peak - used.start)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("family", "changes"),
    [("mixtral", {"lora_rank": 2}), ("llama", {"from_scratch": True})],
    ids=["lora-on-experts", "from-scratch"],
)
def test_an_export_holds_a_small_part_of_the_model(train, tmp_path, family, changes):
    sizes = {"hidden_size": 256, "num_hidden_layers": 24}
    sizes["intermediate_size"] = 512 if family == "mixtral" else 2048
    options = {"max_steps": 1, "global_batch_size": 1} | changes
    small = train("sft", model=save_model(tmp_path / "small", family), **options)
    large = train("sft", model=save_model(tmp_path / "large", family, **sizes), **options)
    words = [sys.executable, "-c", MEASURE, small, large, tmp_path / "out"]
    growth = int(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == large.model_bytes
    assert growth < len(large.model_bytes) / 3


def test_peft_loads_an_adapter_whose_base_model_has_other_labels(train, tmp_path):
    base = train("regression", max_steps=1).model
    run = train("classification", model=base, task="classification", lora_rank=2, max_steps=2)
    config = transformers.AutoConfig.from_pretrained(run.folder / "adapter")
    adapted = peft.AutoPeftModel.from_pretrained(
        run.folder / "adapter",
        id2label=config.id2label,
        label2id=config.label2id,
        ignore_mismatched_sizes=True,
    )
    merged, tokens = reference.load("classification", run.model)[0], torch.arange(2, 9)[None]
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-5, rtol=0)
