"""LoRA adapts the layers that it should in each kind of model, and names what it leaves out."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import isotrain
from isotrain import InputError
from isotrain.config.recipe import ModelChoice
from isotrain.models.building import Loaded
from isotrain.models.lora import add_adapters
from tests.support.runs import as_first_release, assert_same_run, rewind
from tests.support.variants import assert_exports_are_the_trained_model, save_model, trained_names


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else save_model(root / name, name)


@pytest.fixture
def lora(train, tiny):
    data = tiny.data("sft", 5)

    def run(model, **changes):
        options = {"train_data": data, "eval_data": data, "max_steps": 2, "lora_rank": 2}
        trained = train("sft", model=model, **options | changes)
        assert_exports_are_the_trained_model(trained, data)
        return trained

    return run


@pytest.fixture
def report(tiny):
    return lambda model, **more: isotrain.dry_run(
        model=model, train_data=tiny.data("sft", 5), lora_rank=2, **more
    )


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen2_moe", pytest.param("jamba", marks=pytest.mark.slow)]
)
def test_routed_experts_are_adapted_and_routers_are_not(lora, report, models, family):
    run = lora(models(family))
    before = load_file(models(family) / "model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], run.weights[name])}
    assert any(".experts." in name for name in changed)
    assert not any(name.endswith((".gate.weight", ".router.weight")) for name in changed)
    said = report(models(family))
    assert "LoRA adapts the routed experts too" in said
    assert "so that tokens keep their experts" in said


def test_experts_that_are_left_out_are_named(report, models):
    said = report(models("mixtral"), lora_dropout=0.1)
    assert "leaves out experts.gate_up_proj, experts.down_proj (" in said
    assert "can't apply --lora-dropout" in said
    said = report(models("mixtral"), lora_targets="q_proj,w2")
    assert "routed experts too (experts.down_proj)" in said
    assert "k_proj, v_proj, o_proj, experts.gate_up_proj (" in said
    with pytest.raises(InputError, match="Drop --lora-dropout"):
        report(models("mixtral"), lora_targets="experts", lora_dropout=0.1)


@pytest.mark.parametrize("targets", ["experts", "q_proj,v_proj"])
def test_experts_can_be_named_or_left_out(lora, models, targets):
    names = trained_names(
        lora(models("mixtral"), lora_targets=targets, gradient_checkpointing=True)
    )
    assert {"experts" in name for name in names} == {targets == "experts"}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_experts_train_the_same_when_sharded(lora, models, strategy):
    model = models("mixtral")
    assert_same_run(lora(model, workers=2, strategy=strategy), lora(model))


def test_mamba_gets_adapters_only_where_they_act(lora, report, models):
    run = lora(models("mamba"))
    weights = {name: values for (name, _), values in run.state(2)[0].items()}
    assert {name.split(".")[-4] for name in weights} == {"in_proj", "x_proj"}
    assert all(values.any() for values in weights.values())
    assert "leaves out dt_proj, out_proj" in report(models("mamba"))
    with pytest.raises(InputError, match=r"can't adapt .*out_proj.*Drop it from --lora-targets"):
        report(models("mamba"), lora_targets="in_proj,out_proj")


def test_a_refusal_by_peft_is_an_input_error(models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models("mamba"))
    with pytest.raises(InputError, match=r"peft can't add LoRA adapters.*out_proj"):
        add_adapters(Loaded(model), ModelChoice(model="m", lora_rank=2))


def test_a_vision_tower_is_skipped_and_its_processor_is_kept(lora, report, tmp_path):
    base = save_model(tmp_path / "base", "gemma3")
    settings = {"image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 4}
    (base / "preprocessor_config.json").write_text(json.dumps(settings))
    run = lora(base, lora_targets="q_proj")
    assert all("language_model" in name for name in trained_names(run))
    assert "leaves out vision_tower, multi_modal_projector (" in report(base)
    isotrain.export(run.checkpoint(2), tmp_path / "exported")
    for folder in (run.model, run.folder / "adapter", tmp_path / "exported"):
        assert json.loads((folder / "preprocessor_config.json").read_text()) == settings


@pytest.mark.parametrize("targets", ["lm_head", "embed_tokens", "embed_tokens,lm_head,q_proj"])
def test_tied_embeddings_and_the_output_layer_can_be_targets(lora, tiny, targets):
    names = trained_names(lora(tiny.model("llama"), lora_targets=targets))
    assert all(any(target in name for name in names) for target in targets.split(","))


@pytest.mark.parametrize("family", ["mixtral", "gemma3"])
def test_a_run_that_stores_no_plan_keeps_the_layers_that_it_had(train, models, tmp_path, family):
    options = train.options("sft", model=models(family), lora_rank=2, max_steps=2, save_steps=1)
    with as_first_release(options["output_dir"]):
        run = train("sft", **options)
    expected, names = run.model_bytes, trained_names(run)
    assert not any("experts" in name for name in names)
    assert any("vision_tower" in name for name in names) == (family == "gemma3")
    isotrain.export(run, tmp_path / "exported")
    assert (tmp_path / "exported" / "model.safetensors").read_bytes() == expected
    rewind(run, 1)
    assert train("sft", **options).model_bytes == expected


@pytest.mark.parametrize(
    "changes", [{}, {"gradient_checkpointing": True}, {"lora_rank": 2}], ids=str
)
def test_experts_compute_in_bf16_under_bf16(train, models, changes):
    real = torch.nn.functional.grouped_mm
    with mock.patch.object(torch.nn.functional, "grouped_mm", wraps=real) as product:
        run = train("sft", model=models("mixtral"), precision="bf16", max_steps=1, **changes)
    # The trial before step 1 runs in fp32, without gradients.
    trained = [call.args for call in product.call_args_list if call.args[0].requires_grad]
    assert {values.dtype for inputs in trained for values in inputs} == {torch.bfloat16}
    exact = train("sft", model=models("mixtral"), max_steps=1, **changes)
    assert run.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=0.1)
