"""Training goes on from a model that has a head, with labels that may differ from the model's."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import isotrain
from tests.support.runs import rewind
from tests.support.tiny import word_tokenizer

STILL = {"learning_rate": 0, "max_steps": 1}
NLI = ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]
UNNAMED = ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.fixture
def base(tiny, tmp_path):
    """Save a BERT whose head has these labels, as a trainer other than isotrain would."""

    def save(names, head="SequenceClassification", dtype=torch.float32):
        config = transformers.AutoConfig.from_pretrained(tiny.model("bert"))
        config.id2label = dict(enumerate(names))
        torch.manual_seed(1)
        model = getattr(transformers, f"BertFor{head}")(config)
        model.classifier.bias.data.normal_(std=0.1)
        model.to(dtype).save_pretrained(tmp_path / "base")
        word_tokenizer().save_pretrained(tmp_path / "base")
        return tmp_path / "base"

    return save


def rows_with(labels):
    return [{"text": f"w{n} w{copy}", "label": x} for n, x in enumerate(labels) for copy in (8, 9)]


def head_of(folder):
    """Each label's weights and bias, as one list."""
    weights = load_file(folder / "model.safetensors")
    rows = torch.cat([weights["classifier.weight"], weights["classifier.bias"][:, None]], dim=1)
    names = transformers.AutoConfig.from_pretrained(folder).id2label
    return {names[number]: row for number, row in enumerate(rows.float().tolist())}


def origins(run, base):
    """For each of the run's labels, the base model's label whose weights it has."""
    old = {tuple(row): name for name, row in head_of(base).items()}
    return {name: old.get(tuple(row)) for name, row in head_of(run.model).items()}


@pytest.mark.parametrize(
    ("stored", "expected", "said"),
    [
        ("bd", {"a": None, "b": "b", "c": None, "d": "d"}, "2 labels. Added: 'a', 'c'."),
        (
            "cab",
            {"b": "b", "c": "c", "d": None},
            "Added: 'd'. Retired, for having no training row: 'a'.",
        ),
        (NLI, {name.lower(): name for name in NLI}, "'NEUTRAL' to 'neutral'"),
        (
            ["top_up", "CardLost", "a-b"],
            {"Top up": "top_up", "card lost": "CardLost", "a_b": "a-b"},
            "keeps its weights for 3 labels",
        ),
        (["A+", "A-", "-1"], {"a-": "A-", "a": None, "1": None}, "for 1 label."),
        (["x", "b"], {"X": None, "x": "x", "b": "b"}, "Added: 'X'."),
        (["2.0", "10.0"], {"2": "2.0", "10": "10.0", "3": None}, "'2.0' to '2'"),
        (NLI, {"0": "CONTRADICTION", "2": "ENTAILMENT"}, "'ENTAILMENT' to '2'"),
        (UNNAMED, {"0": "LABEL_0", "1": "LABEL_1", "2": "LABEL_2", "3": None}, "Added: '3'."),
        (UNNAMED, {"1": None, "2": None, "3": None}, "starts from random weights"),
        (UNNAMED, {"bad": None, "fair": None, "good": None}, "the data has none of them"),
        (NLI, {"a": None, "b": None, "c": None}, "the data has none of them"),
        (UNNAMED[:2], {"False": "LABEL_0", "True": "LABEL_1"}, "'LABEL_1' to 'True'"),
        (["1", "1.0", "2"], {"1": "1", "2": "2"}, "Retired, for having no training row: '1.0'."),
        (["value"], {"a": None, "b": None}, "head gives one number"),
    ],
)
def test_weights_follow_names_and_both_kinds_of_run_say_so(
    train, base, capsys, stored, expected, said
):
    model = base(stored)
    options = STILL | {"model": model, "train_data": rows_with(expected)}
    assert origins(train("classification", **options), model) == expected
    printed = capsys.readouterr().err
    assert said in printed
    assert said in isotrain.dry_run(**train.options("classification", **options))
    assert printed.count("random") == (0 if any(expected.values()) else 1)


def test_a_head_is_kept_whole_for_some_of_its_labels_and_quietly_for_all(train, base):
    def shown(labels, **changes):
        options = train.options("classification", model=model, train_data=rows_with(labels))
        return isotrain.dry_run(**options, **changes)

    model = base(NLI)
    assert "1 label that no training row has: 'ENTAILMENT'" in shown(NLI[:2])
    assert "model's head" not in shown(NLI) + shown([*NLI, "new"], from_scratch=True)


def test_naming_the_labels_in_the_config_keeps_the_head_as_advised(train, base, tmp_path):
    model, names = base(UNNAMED), ["good", "fair", "bad"]
    named = shutil.copytree(model, tmp_path / "named")
    config = json.loads((named / "config.json").read_text())
    (named / "config.json").write_text(json.dumps(config | {"id2label": dict(enumerate(names))}))
    run = train("classification", model=named, train_data=rows_with(names), **STILL)
    assert origins(run, model) == dict(zip(names, UNNAMED, strict=True))


def test_a_config_may_have_numbers_for_its_label_names(train, base):
    model = base(["1", "2", "3"])
    expected, config = head_of(model), json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"id2label": {0: 1, 1: 2, 2: 3}}))
    run = train("classification", model=model, train_data=rows_with([0, 1, 2, 3]), **STILL)
    assert head_of(run.model).items() >= expected.items()
    assert isotrain.evaluate(model, rows_with([1, 2, 3]))["rows"] == 6


def test_numbers_are_not_the_ids_of_a_head_that_isotrain_ordered(train):
    first = train("classification", max_steps=1)
    run = train("classification", model=first.model, train_data=rows_with([0, 1, 2]), **STILL)
    assert not any(origins(run, first.model).values())


def test_tags_keep_their_weights_with_a_held_out_fraction(train, base, capsys):
    model = base(["O", "B-PER", "I-PER", "B-LOC"], "TokenClassification")
    rows = [{"tokens": ["w1", f"w{n}"], "tags": ["b-per", "O"]} for n in range(4)]
    rows.append({"tokens": ["w1", "w2", "w3"], "tags": ["B_LOC", "B-ORG", "O"]})
    run = train("token-classification", model=model, train_data=rows, eval_fraction=0.4, **STILL)
    assert origins(run, model) == {"O": "O", "b-per": "B-PER", "B_LOC": "B-LOC", "B-ORG": None}
    assert capsys.readouterr().err.count("Added: 'B-ORG'") == 1


@pytest.mark.parametrize(
    ("head", "stored", "task", "rows"),
    [
        (
            "SequenceClassification",
            "ab",
            "token-classification",
            [{"tokens": "w1 w2", "tags": "a b"}],
        ),
        ("TokenClassification", "ab", "classification", rows_with("ab")),
        ("SequenceClassification", "ab", "regression", rows_with([0.5, 1.5])),
        ("MultipleChoice", UNNAMED[:2], "regression", rows_with([0.5, 1.5])),
    ],
)
def test_the_head_of_another_task_is_drawn_anew(train, base, capsys, head, stored, task, rows):
    model = base(stored, head)
    run = train(task, task=task, model=model, train_data=rows, **STILL)
    old = load_file(model / "model.safetensors")["classifier.weight"]
    assert not torch.isin(run.weights["classifier.weight"], old).any()
    assert "its output layer starts from random weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_rank": 2},
        {"freeze": ["classifier"]},
        {"freeze": ["classifier"], "lora_rank": 2},
        {"freeze": ["embeddings"], "precision": "bf16"},
        pytest.param({"strategy": "fsdp", "workers": 2}, marks=pytest.mark.slow),
        pytest.param({"strategy": "zero3", "workers": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_moved_head_survives_export_and_resume(train, base, tmp_path, capsys, changes):
    model = base("dcb", dtype=torch.bfloat16)
    options = {"model": model, "train_data": rows_with("abc"), "output_dir": tmp_path / "run"}
    options |= {"learning_rate": 0, "max_steps": 2, "save_steps": 1} | changes
    run = train("classification", **options)
    assert origins(run, model) == {"a": None, "b": "b", "c": "c"}
    is_frozen = "classifier" in changes.get("freeze", [])
    assert ("can't learn the added labels" in capsys.readouterr().err) == is_frozen
    trained = run.model_bytes
    isotrain.export(run, output=tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").read_bytes() == trained
    rewind(run, 1)
    assert train("classification", **options).model_bytes == trained


def test_a_run_without_head_ids_keeps_its_frozen_head_in_stored_order(
    train, base, tmp_path, monkeypatch
):
    """Such a run comes from a release that loaded any head of the right size as it was."""
    model, lower = base(NLI), [name.lower() for name in NLI]
    options = {"model": model, "train_data": rows_with(lower), "output_dir": tmp_path / "run"}
    options |= {"freeze": ["classifier"], "max_steps": 2, "save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr("isotrain.models.heads.has_head", lambda *_: False)
        run = train("classification", **options)
    assert "head_ids" not in run.record["recipe"]
    assert origins(run, model) == dict(zip(sorted(lower), NLI, strict=True))
    trained = run.model_bytes
    isotrain.export(run, output=tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").read_bytes() == trained
    rewind(run, 1)
    assert train("classification", **options).model_bytes == trained


def test_a_run_folder_and_a_checkpoint_keep_their_heads_like_the_model(train):
    first = train("classification", lora_rank=2, max_steps=1)
    expected = {"low": "low", "new": None, "top": "top"}
    for source in (first.folder, first.checkpoint(1), first.folder / "adapter"):
        run = train("classification", model=source, train_data=rows_with(expected), **STILL)
        assert origins(run, first.model) == expected


def test_added_labels_are_learnt(train, base):
    rows = rows_with("abcd")
    steps = {"optimizer": "adamw", "learning_rate": 0.02, "max_steps": 30, "global_batch_size": 8}
    run = train("classification", model=base("db"), train_data=rows, **steps)
    assert isotrain.evaluate(run, rows)["accuracy"] == 1


def test_evaluation_matches_labels_as_training_does(base, capsys):
    model = base(NLI)
    expected = isotrain.evaluate(model, rows_with(NLI))
    assert "another spelling" not in capsys.readouterr().err
    assert isotrain.evaluate(model, rows_with([name.title() for name in NLI])) == expected
    assert "6 rows with a label that is matched" in capsys.readouterr().err
    assert isotrain.evaluate(model, rows_with(["0.0", "1.0", "2.0"])) == expected


def test_one_new_label_alone_asks_for_rows_of_the_old_ones(base):
    with pytest.raises(isotrain.InputError, match="add rows of the model's labels, which are 'a'"):
        isotrain.dry_run(model=base("ab"), train_data=rows_with("c"), task="classification")


def test_label_names_in_a_language_models_config_are_not_a_head(base):
    model = base("ab")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    assert "keeps its weights" not in isotrain.dry_run(model=model, train_data=rows_with("abc"))


@pytest.mark.parametrize("labels", ["abc", "abcd"])
def test_peft_loads_an_adapter_with_other_labels_as_the_manual_says(train, base, capsys, labels):
    model = base("bcd")
    run = train("classification", model=model, train_data=rows_with(labels), lora_rank=2)
    assert "give the base model the adapter's config.json" in capsys.readouterr().err
    auto_class = transformers.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(run.folder / "adapter")
    loaded = auto_class.from_pretrained(model, config=config, ignore_mismatched_sizes=True)
    loaded = peft.PeftModel.from_pretrained(loaded, run.folder / "adapter")
    merged, tokens = auto_class.from_pretrained(run.model), torch.arange(2, 20)[None]
    assert loaded.config.id2label == dict(enumerate(labels))
    torch.testing.assert_close(loaded(tokens).logits, merged(tokens).logits, atol=1e-5, rtol=0)
