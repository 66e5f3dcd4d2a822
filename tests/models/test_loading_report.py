"""Weights that are drawn at random, or stored but not used, are named before training."""

import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

import isotrain
from isotrain.commands.train import train as train_command
from isotrain.config.commands import TrainOptions
from isotrain.events import Notice
from tests.support.runs import invoke
from tests.support.variants import save_model


@pytest.fixture
def said(tiny):
    def about_weights(model, task="sft", **options):
        report = isotrain.dry_run(model=model, train_data=tiny.data(task), **options)
        return [line for line in report.splitlines() if "weights" in line or "files" in line]

    return about_weights


def with_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_a_whole_model_needs_no_word_and_a_new_head_one_line(said, tiny, tmp_path):
    assert said(tiny.model("llama")) == said(tiny.model("gpt2"), "causal-lm") == []
    assert said(tiny.model("bert"), "classification") == [
        "The head (classifier) starts from random weights."
    ]
    folder = shutil.copytree(tiny.model("bert"), tmp_path / "masked")
    transformers.BertForMaskedLM.from_pretrained(folder).save_pretrained(folder)
    assert said(folder, "classification") == [
        "The head (bert.pooler and classifier) starts from random weights, and the stored cls "
        "will not be used."
    ]


def test_a_missing_output_layer_is_named_in_a_dry_run_and_a_real_one(said, train, tmp_path):
    folder = save_model(tmp_path / "body", tie_word_embeddings=False)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    (line,) = said(folder)
    assert "files lack lm_head, which will start from random weights" in line
    events = []
    options = train.options("sft", model=folder, max_steps=1, lora_rank=2)
    train_command(TrainOptions(**options), events.append)
    assert events.count(Notice(line)) == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 1}, "files hold model.layers.1, which will not be used"),
        ({"num_hidden_layers": 3}, "files lack model.layers.2, which will start from random"),
        ({"intermediate_size": 8}, "model.layers.0.mlp and model.layers.1.mlp don't fit"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_named(said, tmp_path, changes, words):
    (line,) = said(with_config(save_model(tmp_path), **changes))
    assert words in line


def test_weights_that_transformers_drops_quietly_are_named(said, tmp_path, monkeypatch):
    path = save_model(tmp_path) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"mtp.norm.weight": weights["model.norm.weight"].clone()}, path)
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", ["mtp"]
    )
    assert said(tmp_path) == ["The model's files hold mtp, which will not be used."]


def test_from_scratch_says_that_it_ignores_trained_weights(said, tmp_path):
    (line,) = said(save_model(tmp_path), from_scratch=True)
    assert "--from-scratch ignores the trained weights" in line
    (tmp_path / "model.safetensors").unlink()
    assert said(tmp_path, from_scratch=True) == []
    assert said(tmp_path) == [f"{tmp_path} has no weights. Add --from-scratch."]


def test_evaluation_names_the_layers_that_the_config_lacks(tiny, tmp_path):
    words = ["evaluate", save_model(tmp_path), "--data", tiny.data("sft", 5)]
    assert "will not be used" not in invoke(*words).stderr
    with_config(tmp_path, num_hidden_layers=1)
    assert "files hold model.layers.1, which will not be used" in invoke(*words).stderr
