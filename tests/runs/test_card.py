"""An exported model's card is true, can be published, and has a command that reproduces it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import isotrain
from isotrain.runs.card.recipe import public_recipe
from isotrain.runs.command import as_command
from isotrain.runs.record import RunRecord
from tests.support.runs import Run
from tests.support.shell import paste
from tests.support.tiny import make_rows, write_rows
from tests.workloads.custom import cases

FIXTURES = Path(__file__).parents[1] / "fixtures"
COMMIT = "a1" * 20


def card_in(folder):
    return ModelCard.load(Path(folder) / "README.md")


def blocks(card, language):
    tokens = MarkdownIt().parse(card.text)
    return [each.content for each in tokens if each.type == "fence" and each.info == language]


def reproduce(card, files, monkeypatch, folder):
    """Run the card's commands in a new folder, which has `files` under their own names."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    for file in files:
        (shutil.copytree if file.is_dir() else shutil.copy)(file, folder / file.name)
    for line in blocks(card, "sh")[0].splitlines():
        paste(line)
    return Run(folder / "run")


def assert_no_path(folder, root):
    for file in filter(Path.is_file, folder.rglob("*")):
        assert root.name.encode() not in file.read_bytes(), file


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture
def snapshot(tiny, tmp_path):
    """A model as it lies in the hub's cache."""
    place = tmp_path / "hub" / "models--acme--tiny-bert" / "snapshots" / COMMIT
    return shutil.copytree(tiny.model("bert"), place)


def test_the_hub_reads_the_metadata_and_the_chain_is_followed(train, snapshot, root, monkeypatch):
    first = train("classification", model=snapshot, max_steps=2, eval_fraction=0.2, lora_rank=2)
    card = card_in(first.model)
    assert (card.data.base_model, card.data.library_name) == ("acme/tiny-bert", "transformers")
    assert (card.data.pipeline_tag, card.data.license) == ("text-classification", None)
    assert card.data.datasets is None  # That field is for datasets on the hub.
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    logged = {name: first.column(f"eval_{name}")[-1] for name in ("loss", "accuracy", "macro_f1")}
    assert scores == pytest.approx(logged, rel=1e-3)
    assert (
        f"--model acme/tiny-bert --train-data classification-37-0.jsonl --revision {COMMIT}"
        in card.text
    )
    assert f"{first.record['sources'][0]['rows']} examples" in card.text
    assert_no_path(first.model, root)
    adapter = card_in(first.folder / "adapter")
    assert (adapter.data.library_name, adapter.data.base_model_relation) == ("peft", "adapter")
    assert root.name not in adapter.content
    monkeypatch.chdir(isotrain.export(first, f"{first.folder}-adapter", adapter_only=True))
    assert card_in(".").content == adapter.content
    exec(blocks(adapter, "python")[0], {})
    assert Path("merged", "model.safetensors").is_file()

    second = train("classification", model=first, max_steps=1, lora_rank=2)
    assert card_in(second.model).data.base_model == "acme/tiny-bert"
    assert card_in(second.folder / "adapter").data.base_model is None
    assert_no_path(second.model, root)


def test_the_command_reproduces_the_weights_and_the_card(train, tiny, tmp_path, root, monkeypatch):
    rows = [tiny.data("sft", 37, seed) for seed in (1, 2, 3)]
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    options = {"train_data": None, "mix": {rows[0]: 0.7, rows[1]: 0.3}, "max_steps": 4}
    options |= {"eval_data": {"held": rows[2]}, "best_metric": "held_loss", "eval_steps": 2}
    base = tiny.model("llama", 0.1)
    run = train("sft", 0.1, chat_template=template, tokenizer=base, warmup_steps=None, **options)
    assert_no_path(run.model, root)
    card = card_in(run.model)
    assert card.data.base_model is None
    again = reproduce(card, [*rows, template, base], monkeypatch, tmp_path / "elsewhere")
    expected, found = run.weights, again.weights
    assert all(found[name].allclose(expected[name], atol=1e-5, rtol=0) for name in expected)
    assert again.record["fingerprints"] == run.record["fingerprints"]
    assert blocks(card_in(again.model), "sh") == blocks(card, "sh")


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "like", "pipeline"),
    [
        ("regression", None, "text-classification"),
        ("multi-label", "classification", "text-classification"),
        ("token-classification", None, "token-classification"),
        ("causal-lm", None, "text-generation"),
        ("masked-lm", None, "fill-mask"),
        ("seq2seq", None, None),
        ("embedding", None, "sentence-similarity"),
    ],
)
def test_each_tasks_card_loads_and_reproduces_it(
    train, tmp_path, monkeypatch, task, like, pipeline
):
    options = train.options(
        like or task, 0.1, task=task, eval_fraction=0.2, max_steps=2, exact=True
    )
    run = Run(options["output_dir"], isotrain.train(**options))
    card = card_in(run.model)
    assert (card.data.pipeline_tag, bool(card.data.eval_results)) == (pipeline, True)
    files = [options["model"], options["train_data"]]
    assert reproduce(card, files, monkeypatch, tmp_path / "again").model_bytes == run.model_bytes
    monkeypatch.chdir(run.model)
    exec(blocks(card, "python")[0], loaded := {})
    assert next(loaded["model"].parameters()).numel()


def test_an_export_has_the_card_of_its_step(train, tiny, tmp_path, monkeypatch):
    kept = {"save_steps": 1, "keep_checkpoints": 9, "eval_steps": 2, "exact": True}
    run = train("classification", 0.1, max_steps=4, eval_fraction=0.2, **kept)
    isotrain.export(run, tmp_path / "same")
    assert card_in(tmp_path / "same").content == card_in(run.model).content
    isotrain.export(run.checkpoint(3), tmp_path / "three")
    assert card_in(tmp_path / "three").data.eval_results is None
    isotrain.export(run.checkpoint(2), two := tmp_path / "two", dtype="bf16")
    card = card_in(two)
    assert "step 2 of 4" in card.text
    loss = next(each for each in card.data.eval_results if each.metric_type == "loss")
    assert loss.metric_value == pytest.approx(run.column("eval_loss")[0], rel=1e-3)
    files = [tiny.model("bert", 0.1), tiny.data("classification")]
    reproduce(card, files, monkeypatch, tmp_path / "elsewhere")
    weights = "model.safetensors"
    assert Path("exported", weights).read_bytes() == (two / weights).read_bytes()
    assert card_in("run/model").content == card_in(run.model).content


@pytest.mark.slow
def test_the_card_is_the_same_on_any_layout(train):
    options = {"max_steps": 3, "eval_fraction": 0.2}
    one = train("classification", **options)
    other = train("classification", workers=2, strategy="fsdp", micro_batch_tokens=40, **options)
    assert card_in(one.model).content == card_in(other.model).content


def test_labels_and_file_names_stay_text(train, tmp_path, monkeypatch):
    labels = ["<script>x</script>", "`a` | ![b](http://example.org)", "c\n---\n# d"]
    rows = make_rows("classification", 30)
    rows = [row | {"label": labels[number % 3]} for number, row in enumerate(rows)]
    data = write_rows(tmp_path / "```\n# a: <b>.jsonl", rows)
    run = train("classification", train_data=data, eval_fraction=0.2, max_steps=1)
    card = card_in(run.model)
    page = MarkdownIt("gfm-like", {"linkify": False}).render(card.text)
    assert not re.search("<script|<img|<b>|<hr|<a ", page)
    assert page.count("<h1>") == 1
    assert "<code>&lt;script&gt;x&lt;/script&gt;</code>" in page
    assert "<code>`a` | ![b](http://example.org)</code>" in page
    assert "<b>.jsonl" in card.data.eval_results[0].dataset_name
    assert not any(row["text"] in card.content for row in rows if len(row["text"]) > 9)
    monkeypatch.chdir(run.model)
    exec(blocks(card, "python")[0], loaded := {})
    assert loaded["model"].config.id2label[0] == labels[0]


@pytest.mark.slow
def test_a_planned_branch_needs_no_parent_and_another_names_it(train, tiny, tmp_path, monkeypatch):
    parent = train("classification", lr_scheduler="constant", max_steps=2)
    branch = {"branch_from": parent, "max_steps": 4, "threads_per_worker": 1}
    isotrain.train(**branch, output_dir=tmp_path / "planned")
    isotrain.train(**branch, output_dir=tmp_path / "slower", learning_rate=0.001)
    files = [tiny.model("bert"), tiny.data("classification")]
    files.append(parent.folder.rename(tmp_path / "parent-run"))
    for name, given in (("planned", files[:2]), ("slower", files)):
        run = Run(tmp_path / name)
        again = reproduce(card_in(run.model), given, monkeypatch, tmp_path / f"{name}-again")
        expected, found = run.weights, again.weights
        assert all(found[name].allclose(expected[name], atol=1e-6, rtol=0) for name in expected)


@pytest.mark.slow
def test_a_dpo_export_names_its_start_in_one_place(train, tiny, tmp_path, root, monkeypatch):
    rows = [{"prompt": f"w{n}", "chosen": "w1 w2", "rejected": f"w{n + 3}"} for n in range(9)]
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    run = train("sft", task="dpo", train_data=data, tokenizer=tiny.model("llama"), max_steps=1)
    isotrain.export(run, out := tmp_path / "out")
    scores = isotrain.evaluate(run, data)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another-cache"))
    shutil.rmtree(run.folder)
    assert isotrain.evaluate(out, data) == scores
    settings = json.loads((out / "isotrain.json").read_text())
    del settings["details"]["reference"]["choice"]["model"]
    (out / "isotrain.json").write_text(json.dumps(settings))
    assert_no_path(out, root)


def test_a_users_own_model_has_a_card_without_a_command(tmp_path):
    own = {"model": cases.fixed_tagger, "loss": cases.tagging_loss, "collate": cases.pad}
    rows = cases.sequences(5)
    result = isotrain.train(**own, train_data=rows, eval_data=rows, output_dir=tmp_path)
    card = card_in(tmp_path / "model")
    assert card.data.eval_results[0].metric_value == pytest.approx(
        result.metrics["eval_loss"], 1e-3
    )
    assert (blocks(card, "sh"), card.data.pipeline_tag) == ([], None)
    assert yaml.safe_load(blocks(card, "yaml")[0])["learning_rate"] == 1e-3
    branch = {"branch_from": tmp_path, "epochs": 3, "output_dir": f"{tmp_path}-branch"}
    result = isotrain.train(**own, train_data=rows, eval_data=rows, learning_rate=0.1, **branch)
    assert "parent-run/checkpoints/step-1" in card_in(result.model_dir).text
    assert tmp_path.name not in card_in(result.model_dir).content


def published(hub_names=(), **recipe):
    stored = json.loads((FIXTURES / "format-2" / "run" / "run.json").read_text())
    stored["defaulted"] = [name for name in stored["defaulted"] if name not in recipe]
    stored |= {"recipe": stored["recipe"] | recipe, "start": {"hub_names": hub_names}}
    return public_recipe(RunRecord.model_validate(stored))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("/home/ann/private/rows.csv", "rows.csv"),
        ("../ann/rows.csv", "rows.csv"),
        ("ann/rows", "./rows"),
        ("/home/ann/", "./data"),
        ("~ann", "./data"),
        ("/home/ann/part-*/x.jsonl", "part-*/x.jsonl"),
        ("file:///home/ann/rows.csv", "rows.csv"),
        ("s3://ann", "./data"),
        ("https://ann:sesame@ann.example.org/ann/rows.csv?user=ann&path=/a/ann", "rows.csv"),
        ("zip://rows.csv::https://example.org/ann/all.zip?sig=sesame", "zip://rows.csv::all.zip"),
        ("zip://rows.csv::ann/all.zip", "zip://rows.csv::all.zip"),
        ("simplecache::s3://ann/rows.csv", "rows.csv"),
    ],
)
def test_only_a_files_own_name_is_published(given, shown):
    found = published(train_data=given)
    assert (found.options["train_data"], found.hub_datasets) == (shown, {})


def test_urls_that_differ_only_in_their_queries_stay_apart():
    mix = {f"https://example.org/rows.csv?part={part}": part for part in (1, 2)}
    found = published(train_data=None, mix=mix).options["mix"]
    assert found == {"data-1/rows.csv": 1, "data-2/rows.csv": 2}


def test_datasets_on_the_hub_keep_their_names():
    url = "hf://datasets/acme/more/a.csv"
    found = published(["acme/tickets"], train_data="acme/tickets", eval_data=url)
    assert found.hub_datasets == {"acme/tickets": "acme/tickets", url: "acme/more"}


def test_sources_with_one_name_stay_apart_and_their_metrics_hold_no_path():
    held_out = {f"/home/ann/{name}/test.csv": f"/home/ann/{name}/test.csv" for name in "ab"}
    mix = {"/home/ann/web/*.csv": 1, "/home/ann/code/*.csv": 2}
    best = "/home/ann/b/test.csv_loss"
    options = published(train_data=None, mix=mix, eval_data=held_out, best_metric=best).options
    assert "ann" not in as_command(options)
    assert options["best_metric"] == "source-2_loss"
    assert len({*options["mix"], *options["eval_data"].values()}) == 4
