import json

import numpy as np
import pytest
import torch
import transformers

import isotrain
from isotrain.config.commands import TrainOptions
from isotrain.config.loading import load_options
from isotrain.errors import InputError
from tests.support import plain_loops
from tests.support.promise import assert_one_model_through_a_kill
from tests.support.runs import Run, assert_same_run, flags, invoke, largest_difference, rewind
from tests.support.tiny import make_rows, write_rows


@pytest.fixture
def sources(tmp_path):
    def write(task, **counts):
        return [
            write_rows(tmp_path / f"{name}.jsonl", make_rows(task, count, seed))
            for seed, (name, count) in enumerate(counts.items(), 1)
        ]

    return write


def test_a_mixture_trains_as_a_plain_loop_over_the_same_blocks(train, tiny, tmp_path):
    # Each source is a few whole blocks, and each step takes all of one and twice all of the other.
    model = tiny.model("gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    generator, blocks = np.random.default_rng(0), {}
    for name, count in (("a", 3), ("b", 2)):
        blocks[name] = generator.integers(5, len(tokenizer), (count, 11))
        blocks[name].astype("<u2").tofile(tmp_path / f"{name}.bin")
    mix = {tmp_path / "a.bin": 3, tmp_path / "b.bin": 4}
    run = train("causal-lm", train_data=None, mix=mix, max_steps=4, lr_scheduler="constant")

    batch = torch.from_numpy(np.concatenate([blocks["a"], blocks["b"], blocks["b"]]))
    plain, trained = map(transformers.AutoModelForCausalLM.from_pretrained, [model, run.model])
    losses = plain_loops.train(plain, lambda m, _: m(batch, labels=batch).loss, 4, 0.05)
    assert run.column("loss") == pytest.approx(losses, abs=1e-4)
    assert largest_difference(trained.state_dict(), plain.state_dict()) <= 1e-5
    assert run.column("tokens_by_source") == [{"a": 33, "b": 44}] * 4


def test_the_flags_give_exact_shares_and_say_how_often_each_source_repeats(train, sources):
    web, code = sources("causal-lm", web=40, code=3)
    options = train.options("causal-lm", train_data=None, global_batch_size=8, max_tokens=880)
    shown = invoke("train", *flags(options), "--mix", f"{web}=75%", "--mix", f"{code}=0.25")
    run = Run(options["output_dir"])
    # The short last block of each source is filled, so every step has the same tokens.
    assert run.column("tokens_by_source") == [{"web": 66, "code": 22}] * 10
    rows = {source["name"]: source["rows"] for source in run.record["sources"]}
    before_training = shown.stderr.partition("Training on")[0]
    for name, share, drawn in (("web", 75, 60), ("code", 25, 20)):
        times = f"Its {rows[name]} examples will be seen {drawn / rows[name]:.2f} times."
        assert f"{name} gives {share}% of each step. {times}" in before_training


def test_a_config_file_and_python_give_the_same_mixture(train, sources, tmp_path):
    a, b = sources("sft", a=9, b=5)
    (config := tmp_path / "mix.yaml").write_text(f"mix:\n  {a}: 2\n  {b}: 1\n")
    options = train.options("sft", train_data=None, max_steps=3)
    isotrain.train(config, **options)
    listed = train("sft", train_data=None, max_steps=3, mix=[f"{a}=0.5", f"{b}=0.25"])
    assert listed.model_bytes == Run(options["output_dir"]).model_bytes
    assert [sum(each.values()) for each in listed.column("tokens_by_source")] == listed.column(
        "tokens"
    )


@pytest.mark.parametrize(
    "task",
    [
        "classification",
        "regression",
        "token-classification",
        "sft",
        "seq2seq",
        "masked-lm",
        "embedding",
    ],
)
def test_a_step_of_all_rows_is_the_same_from_two_sources_as_from_one(train, tmp_path, task):
    rows, options = make_rows(task, 7), {"task": task, "max_steps": 2}
    parts = {"a": rows[:4], "b": rows[4:]}
    mix = {write_rows(tmp_path / f"{n}.jsonl", part): len(part) for n, part in parts.items()}
    mixed = train(task, **options, train_data=None, mix=mix)
    plain = train(task, **options, train_data=write_rows(tmp_path / "all.jsonl", rows))
    assert mixed.column("tokens") == plain.column("tokens")
    assert mixed.column("loss") == pytest.approx(plain.column("loss"), abs=1e-5)
    assert largest_difference(mixed.weights, plain.weights) <= 1e-5


def test_the_labels_come_from_every_source(train, tmp_path):
    rows = make_rows("classification", 40)
    rare = write_rows(tmp_path / "rare.jsonl", [r for r in rows if r["label"] == "top"])
    usual = write_rows(tmp_path / "usual.jsonl", [r for r in rows if r["label"] != "top"])
    run = train("classification", train_data=None, mix={usual: 1, rare: 1}, max_steps=2)
    config = json.loads((run.model / "config.json").read_text())
    assert sorted(config["label2id"]) == ["low", "mid", "top"]


@pytest.mark.parametrize("labels", ["x,z", [0, 0, 1]])
def test_sets_of_labels_in_different_forms_are_refused(train, tmp_path, labels):
    mix = {
        write_rows(tmp_path / f"{name}.jsonl", [{"text": "w1", "label": label}] * count): 1
        for name, label, count in (("a", ["x", "y"], 5), ("b", labels, 3))
    }
    with pytest.raises(InputError, match=r"b\.jsonl writes its labels in another form"):
        train("classification", task="multi-label", train_data=None, mix=mix)


def test_a_resume_refuses_other_weights_and_takes_moved_files(train, sources, tmp_path):
    a, b = sources("causal-lm", a=20, b=9)
    options = {"train_data": None, "max_steps": 4, "save_steps": 2, "mix": {a: 2, b: 1}}
    whole, broken = train("causal-lm", **options), rewind(train("causal-lm", **options), 2)
    with pytest.raises(InputError, match=r"--mix was .*a.jsonl=2.* now .*a.jsonl=3"):
        train("causal-lm", **options | {"mix": {a: 3, b: 1}}, output_dir=broken)
    moved = {a.rename(tmp_path / "moved.jsonl"): 4, b: 2}
    train("causal-lm", **options | {"mix": moved}, output_dir=broken)
    assert broken.model_bytes == whole.model_bytes
    assert broken.column("tokens_by_source") == whole.column("tokens_by_source")


def test_replay_finds_the_rows_of_each_source(train, sources):
    a, b = sources("sft", a=9, b=5)
    run = train("sft", train_data=None, mix={a: 4, b: 3}, max_steps=2)
    replayed = isotrain.replay(run.folder, step=2)
    assert replayed.matches
    assert (
        sorted(row.place.partition(",")[0] for row in replayed.rows) == [str(a)] * 4 + [str(b)] * 3
    )


def test_dry_run_and_plan_describe_a_mixture(train, sources):
    a, b = sources("causal-lm", a=20, b=9)
    options = train.options("causal-lm", train_data=None, mix={a: 2, b: 1}, eval_fraction=0.3)
    shown = isotrain.dry_run(**options)
    for part in ("Training (a): 14 rows", "Evaluation (b): 3 rows", "b gives 33.33% of each step"):
        assert part in shown
    assert isotrain.plan(**options).fits


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        (["{a}"], "give each source as PATH=WEIGHT"),
        (["{a}=0"], "must be a number above 0"),
        (["{a}=0,7"], "must be a number above 0, such as 0.7"),
        (["{a}=nan"], "must be a number above 0"),
        (["{a}=1", "{a}=2"], "twice"),
        (["{a}=1", "{a.parent}/./a.jsonl=2"], "hold the same data"),
        (["{a}=1", "{a}x.txt=2"], "no such file"),
    ],
)
def test_a_bad_mixture_is_refused(train, sources, mix, message):
    (a,) = sources("causal-lm", a=5)
    with pytest.raises(InputError, match=message):
        train("causal-lm", train_data=None, mix=[item.format(a=a) for item in mix])


def test_train_data_and_mix_exclude_each_other(train):
    with pytest.raises(InputError, match="--train-data or --mix, not both"):
        train("causal-lm", mix={"a.txt": 1})


@pytest.mark.parametrize("task", ["causal-lm", "classification", "token-classification"])
def test_each_evaluation_source_has_its_own_scores(train, sources, task, tmp_path):
    a, b = sources(task, a=9, b=4)
    options = train.options(task, max_steps=2, best_metric="second_loss")
    assert not invoke(
        "train", *flags(options), "--eval-data", a, "--eval-data", f"second={b}"
    ).exit_code
    run = Run(options["output_dir"])
    line = run.lines[-1]
    for name, file in (("a", a), ("second", b)):
        alone = isotrain.evaluate(run.folder, file)
        del alone["rows"]
        assert {m: line[f"eval_{name}_{m}"] for m in alone} == pytest.approx(alone, rel=1e-5)
    assert min(line["eval_a_loss"], line["eval_second_loss"]) < line["eval_loss"]
    if task != "causal-lm":
        both = isotrain.evaluate(run.folder, [a, b])
        del both["rows"]
        assert {m: line[f"eval_{m}"] for m in both} == pytest.approx(both, rel=1e-5)


def test_a_sources_entity_score_falls_back_to_accuracy_without_entities(train):
    rows = [{"tokens": ["w1", "w2"], "tags": ["NOUN", "VERB"]}] * 3
    options = {"train_data": rows, "eval_data": {"a": rows}, "best_metric": "a_entity_f1"}
    run = train("token-classification", **options, max_steps=1)
    assert run.column("eval_a_entity_f1") == run.column("eval_a_accuracy")


@pytest.mark.parametrize("path", ["val.jsonl", "**/val.jsonl"])
def test_one_named_source_is_a_path_in_yaml_and_in_python(tmp_path, path):
    (config := tmp_path / "recipe.yaml").write_text(f"eval_data: web={path}")
    needed = {"model": "gpt2", "train_data": "train.jsonl"}
    for file, given in ((config, {}), (None, {"eval_data": f"web={path}"})):
        assert load_options(TrainOptions, file, needed | given).eval_data == {"web": path}


def test_a_percentage_is_the_decimal_that_it_stands_for():
    options = load_options(TrainOptions, None, {"model": "gpt2", "mix": ["a=33.3%", "b=66.7 %"]})
    assert options.mix == {"a": 0.333, "b": 0.667}


def test_a_path_with_an_equals_sign_is_not_a_name(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lang=en").mkdir()
    write_rows(tmp_path / "lang=en" / "rows.jsonl", make_rows("causal-lm", 5, seed=3))
    run = train("causal-lm", max_steps=1, eval_data="lang=en/*.jsonl")
    assert [name for name in run.lines[-1] if name.endswith("loss")] == ["eval_loss"]


@pytest.mark.slow
def test_one_model_on_any_workers_and_through_a_kill(train, sources, tmp_path, monkeypatch):
    a, b, c = sources("causal-lm", a=30, b=9, c=4)
    mixed = {"train_data": None, "mix": {a: 0.6, b: 0.3, c: 0.1}, "eval_data": {"b": b, "c": c}}
    options = train.options("causal-lm", dropout=0.1, **mixed)
    del options["output_dir"]
    alone, broken = assert_one_model_through_a_kill(options, tmp_path, monkeypatch)
    assert broken.column("tokens_by_source") == alone.column("tokens_by_source")
    assert broken.column("eval_c_loss") == pytest.approx(alone.column("eval_c_loss"), abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("task", ["embedding", "seq2seq", "masked-lm"])
def test_other_tasks_mix_too(train, sources, task):
    a, b = sources(task, a=12, b=5)
    options = {"train_data": None, "mix": {a: 1, b: 1}, "eval_data": {"a": a, "b": b}}
    options |= {"max_steps": 2, "task": task}
    assert_same_run(train(task, **options, workers=2), train(task, **options))


def test_dpo_has_a_reference_for_the_rows_of_every_source(train, tmp_path):
    files = {}
    for name, count in (("a", 12), ("b", 3)):
        rows = [
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "w1 w2"}
            for row in make_rows("sft", count, seed=count)
        ]
        files[name] = write_rows(tmp_path / f"{name}.jsonl", rows)
    mixed = {"train_data": None, "mix": dict.fromkeys(files.values(), 1), "eval_data": files}
    run = train("sft", **mixed, task="dpo", learning_rate=0, max_steps=2)
    # The model stays the reference, so any row with a wrong or missing one would show.
    losses = [*run.column("loss"), *run.column("eval_a_loss"), *run.column("eval_b_loss")]
    assert losses == pytest.approx([np.log(2)] * 4, abs=1e-5)
