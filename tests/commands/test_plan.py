import json
import subprocess
import sys

import pytest
import transformers
from click.testing import CliRunner
from safetensors.numpy import load_file

import isotrain
from isotrain.cli.main import program
from isotrain.config.registry import STRATEGIES
from tests.support import families, llama_8b
from tests.support.tiny import make_rows, text_tokenizer

GIB = 2**30


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    model = llama_8b.write_config(tmp_path_factory.mktemp("plan") / "8b")
    return {"model": model, "device": "cuda", "device_memory": 80}


def test_an_8b_model_is_sized_from_its_config_and_every_alternative_fits(large):
    plan = isotrain.plan(**large, max_length=4096)
    assert not plan.fits
    assert plan.parameters == plan.trained_parameters == llama_8b.WEIGHTS
    state = [plan.parts[name] for name in ("weights", "gradients", "optimizer")]
    assert state == [size * llama_8b.WEIGHTS for size in (4, 4, 8)]
    assert plan.peak_bytes == sum(plan.parts.values())
    assert "sft with 16 rows of 4,096 tokens" in plan.notes[0]

    layout, *recipes = plan.alternatives
    assert (layout.options["strategy"], layout.changes_model) == ("fsdp", False)
    assert [(each.options.get("quantize"), each.changes_model) for each in recipes] == [
        (None, True),
        ("nf4", True),
    ]
    for alternative in plan.alternatives:
        again = isotrain.plan(**large, max_length=4096, **alternative.options)
        assert (again.fits, again.peak_bytes) == (True, alternative.peak_bytes)
        assert again.peak_bytes <= 80 * GIB


def test_a_run_fits_as_soon_as_its_smallest_passes_do(large):
    options = large | {"workers": 4, "strategy": "fsdp", "max_length": 128, "global_batch_size": 64}
    least = isotrain.plan(**options, micro_batch_tokens=128).peak_bytes / GIB
    assert all(isotrain.plan(**options | {"device_memory": least + n}).fits for n in (0.1, 2, 5))


def test_a_model_whose_layers_differ_is_planned_and_trained(train, tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "num_key_value_heads": 2}
    sizes = {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 101}
    model = families.build("gemma4_text", "CausalLM", **layers, **sizes)
    assert model.config.is_heterogeneous
    for part in (model, text_tokenizer()):
        part.save_pretrained(tmp_path / "gemma4")
    options = {"model": tmp_path / "gemma4", "max_steps": 1, "max_length": 32}
    assert isotrain.plan(**train.options("causal-lm", **options)).fits
    assert train("causal-lm", **options).steps == [1]


def test_a_pass_that_is_too_large_is_the_first_thing_to_go(large):
    options = {"workers": 8, "strategy": "fsdp", "global_batch_size": 512}
    plan = isotrain.plan(**large, **options, micro_batch_tokens=32768)
    assert [each.options for each in plan.alternatives] == [{"micro_batch_tokens": None}]


def test_a_fixed_cut_is_planned_at_its_own_size(tmp_path):
    def plan(**settings):
        sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
        transformers.DebertaV2Config(**sizes, **settings).save_pretrained(tmp_path)
        return isotrain.plan(model=tmp_path, device="cuda", device_memory=14)

    fixed, free = plan(relative_attention=True), plan(relative_attention=False)
    assert (fixed.fits, fixed.pass_tokens) == (False, 4096)
    assert free.fits
    assert free.pass_tokens < 4096
    assert any("its passes are fixed at 4,096 tokens" in note for note in free.notes)


def test_a_smaller_fixed_cut_is_listed_as_another_model(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    options = {"model": llama_8b.write_config(tmp_path / "8b", rope_parameters=rotary)}
    options |= {"device": "cuda", "device_memory": 40, "lora_rank": 16, "global_batch_size": 512}
    plan = isotrain.plan(**options, micro_batch_tokens=131072)
    cuts = [each for each in plan.alternatives if "micro_batch_tokens" in each.options]
    assert [each.changes_model for each in cuts] == [True]
    assert isotrain.plan(**options | cuts[0].options).fits


def test_a_model_that_cant_be_quantised_is_not_sent_to_qlora(tmp_path):
    transformers.FalconConfig().save_pretrained(tmp_path)
    options = {"model": tmp_path, "device": "cuda", "device_memory": 80}
    alternatives = [each.options for each in isotrain.plan(**options).alternatives]
    assert [each for each in alternatives if "lora_rank" in each] == [{"lora_rank": 16}]
    with pytest.raises(isotrain.InputError, match=r"its own class, FalconLinear.*Drop --quantize"):
        isotrain.plan(**options, lora_rank=16, quantize="nf4")


def test_exact_runs_are_sent_to_fsdp(large):
    first = isotrain.plan(**large, exact=True).alternatives[0]
    assert (first.options["strategy"], first.changes_model) == ("fsdp", False)
    assert isotrain.plan(**large | first.options, exact=True).fits


def test_cpu_workers_share_the_machine(tiny):
    options = {"model": tiny.model("llama"), "device": "cpu", "device_memory": 2}
    assert isotrain.plan(**options).fits
    crowded = isotrain.plan(**options, workers=16)
    assert not crowded.fits
    assert crowded.alternatives[0].options["workers"] < 16


def test_every_strategy_holds_less_than_ddp(large):
    peaks = {
        name: isotrain.plan(**large, workers=8, strategy=name, micro_batch_tokens=1024).peak_bytes
        for name in STRATEGIES
    }
    assert peaks["ddp"] > peaks["zero1"] > peaks["zero2"] > max(peaks["zero3"], peaks["fsdp"])


def test_it_counts_what_a_run_trains_and_writes_nothing(train):
    options = train.options("classification", max_steps=1, freeze="embeddings")
    plan = isotrain.plan(**options)
    assert plan.fits
    assert not options["output_dir"].exists()
    weights = load_file(f"{isotrain.train(**options).model_dir}/model.safetensors")
    assert plan.parameters == sum(values.size for values in weights.values())
    trained = sum(values.size for name, values in weights.items() if "embeddings" not in name)
    assert (plan.trained_parameters, plan.parts["gradients"]) == (trained, 4 * trained)


def test_a_pass_holds_no_more_than_a_steps_tokens(tiny):
    rows = [{"text": "w1 w2 w3", "label": label} for label in ("a", "b")] * 4
    plan = isotrain.plan(model=tiny.model("bert"), train_data=rows, global_batch_size=4)
    assert plan.pass_tokens == 4 * 5


def test_without_a_tokenizer_the_data_still_gives_the_task(large):
    plan = isotrain.plan(**large, train_data=make_rows("classification", 9))
    assert "no tokenizer" in plan.notes[0]
    assert "classification with 32 rows of 512 tokens" in plan.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "no GPU.*--device-memory"),
        ({"address": "auto"}, "doesn't contact the cluster"),
        ({"device_memory": 0}, "--device-memory can't be 0"),
        ({"task": "sft"}, "can't do sft"),
        ({"max_length": 65}, "takes 64"),
        ({"loss": len}, "for Hugging Face models"),
    ],
)
def test_mistakes_are_explained(tiny, options, message):
    with pytest.raises(isotrain.InputError, match=message):
        isotrain.plan(model=tiny.model("bert"), **options)


def test_the_command_names_the_flags_that_fit(large):
    flags = [f"--model={large['model']}", "--device=cuda", "--device-memory=80", "--workers=8"]
    result = CliRunner().invoke(program, ["plan", *flags])
    assert result.exit_code == 0
    assert "The run does not fit" in result.output
    assert "gives the same model, with:\n  --strategy fsdp  (" in result.output


@pytest.mark.slow
def test_planning_takes_little_memory_and_no_ray(large):
    code = (
        "import atexit, re, sys; from isotrain.cli.main import main\n"
        "peak = lambda: re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1]\n"
        "atexit.register(lambda: print(peak(), 'ray' in sys.modules)); main()"
    )
    flags = [f"--model={large['model']}", "--device=cuda", "--device-memory=80", "--json"]
    command = [sys.executable, "-c", code, "plan", *flags, "--workers=64", "--strategy=fsdp"]
    answer, cost = subprocess.check_output(command, text=True).splitlines()
    assert json.loads(answer)["fits"] is True
    kibibytes, imported_ray = cost.split()
    assert int(kibibytes) * 1024 < 4 * GIB
    assert imported_ray == "False"
