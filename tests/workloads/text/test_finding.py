"""Every command takes a run, its model, a checkpoint and an adapter."""

import json
import shutil
from pathlib import Path

import fsspec
import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import isotrain
from isotrain import InputError
from isotrain.runs.storage import Folder
from tests.support import reference
from tests.support.runs import Run, Trainer, flags, invoke, largest_difference, rewind
from tests.support.variants import save_model

PARTS = ["", "model", "checkpoints/step-2", "adapter"]


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    options = {"lora_rank": 2, "max_steps": 2, "save_steps": 1}
    train = Trainer(tiny, tmp_path_factory.mktemp("first"))
    return train("classification", eval_data=tiny.data("classification", 5), **options)


@pytest.fixture
def first(finished, tmp_path):
    return Run(shutil.copytree(finished.folder, tmp_path / "first"))


def weights_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def foreign_adapter(model, folder, **settings):
    """Save an adapter as peft alone does, and return the adapted model."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("part", PARTS)
def test_each_part_of_a_run_is_the_same_model_to_every_command(first, train, tiny, tmp_path, part):
    model, data = first.folder / part, tiny.data("classification", 5)
    expected = first.column("eval_loss")[-1]
    assert isotrain.evaluate(model, data)["loss"] == pytest.approx(expected, abs=1e-5)
    assert isotrain.predict(model, ["w1 w2"]) == isotrain.predict(first.model, ["w1 w2"])
    assert (
        largest_difference(weights_of(isotrain.export(model, tmp_path / "x")), first.weights) == 0
    )
    second = train("classification", model=model, tokenizer=model, max_steps=1, learning_rate=0)
    assert largest_difference(second.weights, first.weights) == 0


@pytest.mark.parametrize("part", ["checkpoints/step-1", "adapter"])
def test_a_run_from_a_checkpoint_or_adapter_resumes_and_exports(first, train, tmp_path, part):
    shutil.rmtree(first.model)
    options = {"model": first.folder / part, "lora_rank": 2, "max_steps": 2, "save_steps": 1}
    options = train.options("classification", **options)
    assert "write it out with `isotrain export`" in isotrain.dry_run(**options)
    run = train("classification", **options)
    expected = run.model_bytes
    assert run.record["recipe"]["model"] == str(first.folder / part)
    rewind(run, 1)
    assert train("classification", **options).model_bytes == expected
    assert run.record["layouts"][-1]["first_step"] == 2
    isotrain.export(run, tmp_path / "exported")
    assert (tmp_path / "exported" / "model.safetensors").read_bytes() == expected

    shutil.rmtree(first.folder / part)
    with pytest.raises(InputError, match=rf"its base model .*{part} can't be opened.*or use"):
        isotrain.export(run, tmp_path / "again")


@pytest.mark.parametrize("part", PARTS)
def test_a_run_cannot_start_from_its_own_folder(first, train, part):
    before = first.record
    with pytest.raises(InputError, match="is part of the run in --output-dir"):
        train("classification", model=first.folder / part, output_dir=first.folder)
    assert first.record == before


@pytest.mark.parametrize("part", ["", "checkpoints/step-2", "adapter"])
def test_a_run_at_a_url_can_be_trained_further(first, train, tmp_path, part):
    url = f"memory://{tmp_path.name}"
    Folder.at(url).upload(first.folder)
    if part:
        Folder.at(url).remove("model")
    run = train("classification", model=f"{url}/{part}", max_steps=1, learning_rate=0)
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert run.record["recipe"]["model"] == f"{url}/{part or 'model'}"
    assert largest_difference(run.weights, first.weights) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "task_type": "CAUSAL_LM"},
        {"target_modules": ["q_proj", "lm_head"], "use_rslora": True},
        {"target_modules": ["v_proj"], "use_dora": True, "modules_to_save": ["lm_head"]},
    ],
    ids=["plain", "output-layer", "dora"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_from_elsewhere_gives_pefts_logits(tiny, tmp_path, settings):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.model("llama"))
    adapted = foreign_adapter(base, tmp_path / "adapter", **settings)
    merged, _ = reference.load("sft", isotrain.export(tmp_path / "adapter", tmp_path / "merged"))
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [3]}],
    ids=["frozen tables", "whole tables", "rows"],
)
def test_an_adapter_from_elsewhere_may_have_more_tokens(tmp_path, settings, tied):
    base, tokenizer = reference.load("sft", save_model(tmp_path / "base", tie_word_embeddings=tied))
    tokenizer.add_tokens(["<a>"])
    base.resize_token_embeddings(len(tokenizer))
    adapted = foreign_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], **settings)
    for parameter in (p for p in adapted.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    merged, again = reference.load("sft", isotrain.export(tmp_path / "adapter", tmp_path / "out"))
    tokens = again("w1<a>", return_tensors="pt")["input_ids"]
    assert tokens[0, -1] == len(tokenizer) - 1
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)


def test_an_adapter_whose_layers_the_base_lacks_is_refused(tiny, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.model("llama"))
    foreign_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    path = tmp_path / "adapter" / "adapter_config.json"
    settings = json.loads(path.read_text())
    for change, cause in [
        ({"target_modules": ["q_proj"]}, "their layers differ, as .*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "their layers differ, as .*k_proj"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
    ]:
        path.write_text(json.dumps(settings | change))
        with pytest.raises(InputError, match=cause):
            isotrain.export(tmp_path / "adapter", tmp_path / "merged")


def test_a_classifiers_adapter_brings_its_head_or_is_refused(tiny, tmp_path):
    def base():
        auto_class = transformers.AutoModelForSequenceClassification
        return auto_class.from_pretrained(tiny.model("bert"), num_labels=3)

    adapted = foreign_adapter(base(), tmp_path / "whole", task_type="SEQ_CLS")
    merged, _ = reference.load(
        "classification", isotrain.export(tmp_path / "whole", tmp_path / "x")
    )
    tokens = torch.arange(2, 20)[None]
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-5, rtol=0)
    foreign_adapter(base(), tmp_path / "headless")
    with pytest.raises(InputError, match=r"has no classifier\.bias"):
        isotrain.predict(tmp_path / "headless", ["w1"])


def test_an_adapter_on_the_hub_is_fetched_with_its_base(tiny, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns, **_):
        (snapshot := tmp_path / "c0ffee").mkdir(exist_ok=True)
        for file in (f for pattern in allow_patterns for f in (tmp_path / name).glob(pattern)):
            shutil.copy(file, snapshot)
        return str(snapshot)

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.model("llama"))
    foreign_adapter(base, tmp_path / "owner" / "tuned")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    data = tiny.data("sft", 5)
    assert "fetches no weights" in isotrain.dry_run(model="owner/tuned", train_data=data)
    assert isotrain.evaluate("owner/tuned", data) == isotrain.evaluate(
        tmp_path / "owner/tuned", data
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "/gone"}, "base model can't be opened.*/gone is not a folder"),
        ({"base_model_name_or_path": None}, "doesn't name its base model"),
        ({"base_model_name_or_path": "."}, "names itself as its base"),
        ({"target_modules": ["k_proj"]}, "Can't merge the adapter"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "can't be merged"),
    ],
)
def test_an_adapter_that_cannot_be_used_says_why(tiny, tmp_path, monkeypatch, changes, message):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.model("llama"))
    foreign_adapter(base, tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        isotrain.evaluate(tmp_path, tiny.data("sft", 5))


def test_export_gives_the_best_step_as_evaluate_does(train, tiny, tmp_path):
    # The rows to evaluate on have other labels, so training makes their loss worse.
    rows = [{"text": "w0 w5", "label": "top"}, {"text": "w2 w5", "label": "low"}]
    data = [{"text": "w0 w5", "label": "low"}, {"text": "w2 w5", "label": "top"}]
    options = {"train_data": data, "eval_data": rows, "best_metric": "loss", "eval_steps": 1}
    run = train("classification", max_steps=4, **options)
    best, expected = run.record["exported_step"], run.model_bytes
    assert best < 4

    def exported(name):
        said = invoke("export", run.folder, "--output", tmp_path / name).stderr
        assert (tmp_path / name / "model.safetensors").read_bytes() == expected
        return said

    assert f"step {best}, the best by loss." in exported("finished")
    shutil.move(run.checkpoint(best), tmp_path / "aside")
    assert "is copied" in exported("copied")
    shutil.move(tmp_path / "aside", run.checkpoint(best))
    rewind(run, 4)
    assert f"step {best}, the best by loss. The run has not finished" in exported("unfinished")
    with pytest.raises(InputError, match=rf"no model yet.*step-{best}"):
        isotrain.evaluate(run, rows)


def test_the_advice_for_training_a_from_scratch_run_further_works(train, tmp_path):
    options = train.options("causal-lm", from_scratch=True, max_steps=1)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump({name: str(value) for name, value in options.items()}))
    run = Run(options["output_dir"], isotrain.train(recipe))
    with pytest.raises(InputError, match="give its model as --model, with --no-from-scratch"):
        isotrain.train(recipe, max_steps=2)
    words = ["train", recipe, "--model", run.model, "--learning-rate", 0, "--output-dir"]
    said = invoke(*words, tmp_path / "ignoring").stderr
    assert f"--from-scratch ignores the trained weights of {run.model}" in said
    assert "ignores" not in invoke(*words, tmp_path / "further", "--no-from-scratch").stderr
    assert largest_difference(Run(tmp_path / "further").weights, run.weights) == 0


@pytest.mark.slow
def test_verify_takes_a_checkpoint(first, tiny, pooled_workers):
    options = tiny.recipe("classification") | {"model": first.checkpoint(1), "steps": 4}
    done = invoke("verify", *flags(options))
    assert done.exit_code == 0, done.output
