"""With --trust-remote-code, a model that comes with its own code is trained like any other."""

import json
import os
import pickle
import subprocess

import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image

import isotrain
from isotrain.errors import InputError
from isotrain.models.building import Architecture
from isotrain.models.fast import is_sped_up, speed_up
from isotrain.models.flops import count_flops
from isotrain.models.source import Source, load_config, load_tokenizer, with_code
from tests.support import photographs, reference
from tests.support.network import loopback_torchrun
from tests.support.remote_code import TOY_CLASSES, RemoteModels, edit, trusted
from tests.support.runs import (
    PROGRAM,
    Run,
    assert_same_run,
    flags,
    invoke,
    largest_difference,
    rewind,
)
from tests.support.tiny import make_rows, write_rows

TRUST = {"trust_remote_code": True}
CAUSAL, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
PROMPTS = ["w1", "w2 w30 w7 w9 w11", "w5 w6"]


@pytest.fixture
def remote(tmp_path):
    return RemoteModels(tmp_path)


def permitted(folder):
    return with_code(Source(str(folder), folder, None))


def logits_in(folder, auto_class=CAUSAL, model=None):
    inputs = trusted("AutoTokenizer", folder)(PROMPTS[1], return_tensors="pt")
    with torch.no_grad():
        return (model or trusted(auto_class, folder))(**inputs).logits


@pytest.mark.parametrize(
    ("kind", "task", "layout"),
    [
        ("toy", "causal-lm", {}),
        ("toy", "causal-lm", {"workers": 2}),
        ("toy", "classification", {"workers": 2, "strategy": "fsdp"}),
        ("lookalike", "causal-lm", {}),
    ],
)
def test_training_equals_a_plain_loop(kind, task, layout, remote, train, monkeypatch):
    head = CAUSAL if task == "causal-lm" else CLASSIFIER
    model = remote.toy(head) if kind == "toy" else remote.lookalike()
    options = {"model": model, "max_steps": 4} | TRUST
    run = train(task, **options, **layout)

    def load(_, folder):
        return trusted(head, folder), trusted("AutoTokenizer", folder)

    monkeypatch.setattr(reference, "load", load)
    expected, losses, norms = reference.train(task, model, train.options(task, **options), 4)
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert largest_difference(trusted(head, run.model).state_dict(), expected.state_dict()) < 1e-6
    torch.testing.assert_close(logits_in(run.model, head), logits_in(model, model=expected))


def test_a_class_that_reuses_a_known_type_gets_nothing_meant_for_that_type(remote, train):
    source = permitted(remote.lookalike())
    model = Architecture(CAUSAL, load_config(source)).fresh()
    speed_up(model)
    assert not is_sped_up(model)
    assert count_flops(model, "causal-lm") is None
    with pytest.raises(InputError, match="can't do classification"):  # Not with Llama's own head.
        train("classification", model=source.folder, task="classification", **TRUST)


def test_from_scratch_with_dropout_is_the_same_on_two_workers_and_after_a_resume(remote, train):
    model = remote.toy(dropout=0.3)
    (model / "model.safetensors").unlink()
    options = {"model": model, "from_scratch": True, "max_steps": 4, "save_steps": 2} | TRUST
    alone, together = train("causal-lm", **options), train("causal-lm", **options, workers=2)
    assert_same_run(together, alone)
    train("causal-lm", **options, output_dir=rewind(together, 2).folder)
    assert_same_run(together, alone)


def test_generation_gives_what_plain_transformers_gives_for_each_prompt_alone(remote, train):
    for model in (remote.toy(), remote.lookalike()):
        run = train("causal-lm", model=model, max_steps=2, **TRUST)
        plain, tokenizer = trusted(CAUSAL, run.model), trusted("AutoTokenizer", run.model)
        expected = []
        for prompt in PROMPTS:
            inputs = tokenizer(prompt, return_tensors="pt")
            ids = plain.generate(**inputs, max_new_tokens=5, do_sample=False)[0]
            new = ids[inputs["input_ids"].shape[1] :]
            expected.append(tokenizer.decode(new, skip_special_tokens=True).strip())
        rows = [{"text": prompt} for prompt in PROMPTS]
        answers = isotrain.predict(run, rows, max_new_tokens=5, **TRUST)
        assert [answer["prediction"].strip() for answer in answers] == expected
        assert any(expected)


def test_a_lora_run_is_used_in_each_of_its_forms(remote, train, tmp_path):
    model = remote.toy()
    run = train("classification", model=model, lora_rank=2, max_steps=3, **TRUST)
    expected = logits_in(run.model, CLASSIFIER)
    isotrain.export(run, tmp_path / "adapter", adapter_only=True, **TRUST)
    for form in (run, run.checkpoint(3), tmp_path / "adapter"):
        answer = isotrain.predict(form, text=PROMPTS[1], **TRUST)
        assert answer["score"] == pytest.approx(float(expected.softmax(-1).max()), abs=1e-5)
    for number, form in enumerate((run, run.model, tmp_path / "adapter")):
        isotrain.export(form, tmp_path / f"half-{number}", dtype="fp16", **TRUST)
        half = logits_in(tmp_path / f"half-{number}", CLASSIFIER).float()
        torch.testing.assert_close(half, expected, atol=0.02, rtol=0)

    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=3, **TRUST
    )
    adapted = PeftModel.from_pretrained(base, run.folder / "adapter")
    torch.testing.assert_close(logits_in(run.model, model=adapted), expected)


def test_the_other_commands_take_the_flag(remote, train, tiny, tmp_path):
    options = train.options("causal-lm", model=remote.toy(), max_steps=2, **TRUST)
    assert "modeling_toy.py" in isotrain.dry_run(**options)
    weights = trusted(CAUSAL, options["model"]).num_parameters()
    assert isotrain.plan(**options).parameters == weights
    finished = invoke("train", *flags(options))
    assert finished.exit_code == 0, finished.output
    suggested = [line for line in finished.stdout.splitlines() if line.startswith("  isotrain ")]
    assert {"--trust-remote-code" in line for line in suggested} == {True}
    run = Run(options["output_dir"])
    assert isotrain.replay(run, step=2, **TRUST).matches

    corpus = tmp_path / "corpus"
    data = {"model": options["model"], "train_data": options["train_data"]}
    isotrain.prepare(**data, output=corpus, workers=1, **TRUST)
    prepared = train("causal-lm", **data | {"train_data": corpus}, max_steps=2, **TRUST)
    assert prepared.model_bytes == run.model_bytes
    branch = tmp_path / "branch"
    assert isotrain.train(branch_from=run, output_dir=branch, max_steps=3, **TRUST).steps == 3


def test_preferences_are_scored_against_the_starting_model(remote, train, tmp_path):
    rows = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "w9 w9"}
        for row in make_rows("sft", 8)
    ]
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    options = {"train_data": data, "eval_data": data, "task": "dpo", "max_steps": 2}
    run = train("sft", model=remote.lookalike(), **options, **TRUST)
    loss = isotrain.evaluate(run, data, **TRUST)["loss"]
    assert loss == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


def test_an_embedding_model_is_its_own_body_with_the_usual_pooling(remote, train):
    model = remote.toy("AutoModel")
    run = train("embedding", model=model, max_steps=2, **TRUST)
    with torch.no_grad():
        inputs = trusted("AutoTokenizer", run.model)(PROMPTS[1], return_tensors="pt")
        mean = trusted("AutoModel", run.model)(**inputs).last_hidden_state[0].mean(0)
    answer = isotrain.predict(run, text=PROMPTS[1], **TRUST)
    assert answer["embedding"] == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)
    (model / "modules.json").write_text('[{"type": "custom_st.Transformer", "path": ""}]')
    with pytest.raises(InputError, match=r"custom_st\.Transformer module"):
        train("embedding", model=model, **TRUST)


def test_an_image_processor_with_its_own_code(remote, tmp_path):
    data, model = photographs.write_classes(tmp_path / "data"), remote.image_model()
    options = {"model": model, "train_data": data, "output_dir": tmp_path / "run", "max_steps": 2}
    with pytest.raises(InputError, match=r"image_processing_toy\.py.*--trust-remote-code"):
        isotrain.train(**options)
    assert not remote.was_imported
    isotrain.train(**options, **TRUST)
    saved, path = tmp_path / "run" / "model", next(data.rglob("*.png"))
    processor = trusted("AutoImageProcessor", saved)
    assert type(processor).__name__ == "NegativeImageProcessor"
    inputs = processor(Image.open(path), return_tensors="pt")
    scores = trusted("AutoModelForImageClassification", saved)(**inputs).logits.softmax(-1)
    (answer,) = isotrain.predict(saved, [{"image": str(path)}], **TRUST)
    assert answer["score"] == pytest.approx(scores.max().item(), abs=1e-5)


def test_changed_code_is_refused_on_resume_and_never_meets_old_tokens(remote, train):
    model = remote.toy()
    options = {"model": model, "max_steps": 2, "save_steps": 1} | TRUST
    run = rewind(train("causal-lm", **options), 1)
    for file, old, new in [
        ("layers.py", "STRENGTH = 1.0", "STRENGTH = 2.0"),
        ("tokenization_toy.py", "return text.split()", "return text.split()[::-1]"),
    ]:
        text = (model / file).read_text()
        (model / file).write_text(text.replace(old, new))
        with pytest.raises(InputError, match=r"code \(.*\) has changed.*blueprint"):
            train("causal-lm", **options, output_dir=run.folder)
        with pytest.raises(InputError, match="has changed"):
            isotrain.replay(run, step=1, **TRUST)
        assert train("causal-lm", **options).column("loss")[0] != run.column("loss")[0]
        (model / file).write_bytes((run.folder / "blueprint" / file).read_bytes())
    (model / "notes.py").write_text("raise SystemExit")  # Nothing imports it.
    assert train("causal-lm", **options, output_dir=run.folder).steps == [1, 2]


def test_the_flag_changes_nothing_for_an_ordinary_model(train):
    plain, flagged = (train("classification", max_steps=1, **given) for given in ({}, TRUST))
    assert flagged.record["fingerprint"] == plain.record["fingerprint"]
    assert plain.record["fingerprints"].keys() == {"model", "train_data", "eval_data"}
    assert (flagged.model / "config.json").read_text() == (plain.model / "config.json").read_text()


def test_buffers_that_the_code_computes_are_not_left_blank(remote):
    model = remote.toy()
    buffer = (
        'self.register_buffer("steps", torch.arange(500.0), persistent=False)\n        self.mix'
    )
    (model / "layers.py").write_text(
        (model / "layers.py").read_text().replace("self.mix", buffer, 1)
    )
    loaded = Architecture(CAUSAL, load_config(permitted(model))).pretrained(model)
    assert torch.equal(loaded.model.toy.layers[0].steps, torch.arange(500.0))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("layers.py", "import absent_package", "No module named 'absent_package'.*installed"),
        ("layers.py", "def ToyBlock(config): 1 / 0", "can't .*ZeroDivisionError"),
        ("modeling_toy.py", None, "modeling_toy.py, and that file is missing"),
    ],
)
def test_broken_code_gets_an_error_that_names_the_cause(file, text, message, remote, train):
    model = remote.toy()
    (model / file).write_text(text) if text else (model / file).unlink()
    with pytest.raises(InputError, match=message):
        train("causal-lm", model=model, **TRUST)


def test_a_reference_cannot_name_a_path(remote):
    model = remote.toy()
    edit(model / "config.json", auto_map=TOY_CLASSES | {"AutoModel": "../layers.ToyBlock"})
    with pytest.raises(InputError, match=r"Write it as module\.Class"):
        permitted(model)


def test_a_config_and_a_tokenizer_take_their_code_to_another_host(remote, tmp_path):
    """Pickled twice, as a worker does for its loader processes. The model's folder is gone."""
    source = permitted(remote.toy())
    payload = pickle.dumps((load_tokenizer(source), load_config(source)))
    source.folder.rename(tmp_path / "gone")
    for _ in range(2):
        remote.forget()
        tokenizer, config = pickle.loads(payload)
        payload = pickle.dumps((tokenizer, config))
        assert remote.was_imported
    assert tokenizer("w0 w1")["input_ids"] == [2, 3]
    assert type(Architecture(CAUSAL, config).fresh()).__name__ == "ToyForCausalLM"
    assert json.loads(config.to_json_string())["auto_map"] == TOY_CLASSES


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["local", pytest.param("torchrun", marks=pytest.mark.full)])
def test_fresh_processes_with_an_empty_modules_cache(launcher, remote, train, tmp_path):
    options = {"model": remote.toy(dropout=0.3), "max_steps": 3} | TRUST
    expected, given = train("causal-lm", **options), train.options("causal-lm", **options)
    words = [*PROGRAM, "train", *flags(given), "--workers", "2"]
    variables = {name: str(tmp_path / name) for name in ("HF_MODULES_CACHE", "ISOTRAIN_CACHE")}
    if launcher == "torchrun":
        torchrun, its = loopback_torchrun(2, tmp_path)
        words, variables = [*torchrun, *words[1:-2]], variables | its
    subprocess.run(words, env=os.environ | variables, check=True, stdin=subprocess.DEVNULL)
    assert_same_run(Run(given["output_dir"]), expected)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_ray_workers_with_another_modules_cache(cluster, remote, train, tiny, tmp_path):
    options = {"model": remote.toy(dropout=0.3), "max_steps": 3, "from_scratch": True} | TRUST
    theirs = {"env_vars": {"HF_MODULES_CACHE": str(tmp_path / "theirs")}}
    on_ray = {"address": cluster.address, "workers": 2, "runtime_env": theirs}
    run = train("causal-lm", **options, **on_ray)
    assert any((tmp_path / "theirs").glob("*/modeling_toy.py"))
    assert_same_run(run, train("causal-lm", **options))
    data = tiny.data("causal-lm")
    here, there = (isotrain.evaluate(run, data, **TRUST, **place) for place in ({}, on_ray))
    assert there == pytest.approx(here, rel=1e-5)
