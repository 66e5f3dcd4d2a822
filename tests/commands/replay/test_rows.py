"""The rows that a replay lists: their losses, their places and their excerpts."""

import csv
import json
import re

import numpy as np
import pytest
import torch

import isotrain
from isotrain.commands.replay.rows import excerpt
from isotrain.engine.order import RowOrder
from isotrain.engine.seeds import derive, scrambled
from isotrain.models.dropout import RowMasks
from isotrain.workloads.text import origins
from tests.support import families, reference
from tests.support.runs import invoke
from tests.support.tiny import make_rows, text_tokenizer, word_tokenizer, write_rows

TASKS = ["classification", "regression", "token-classification", "causal-lm", "sft"]


def reference_losses(task, model, tokenizer, options, step, masks=None):
    """By example: the stock model's mean loss on that row alone, and the row's targets."""
    rows = reference.read_rows(options["train_data"])
    data = reference.examples(task, rows, tokenizer, model.config, options.get("max_length"))
    found = {}
    for place, row in enumerate(RowOrder(len(data), 7, seed=0).rows_of(step).tolist()):
        batch = reference.collate([data[row]])
        labels = batch["labels"][:, 1:] if task in ("causal-lm", "sft") else batch["labels"]
        with masks(place) if masks else torch.no_grad():
            found[row] = model(**batch).loss.item(), int((labels != -100).sum())
    return found


def assert_losses(result, expected):
    targets = sum(count for _, count in expected.values())
    assert {row.example: row.loss_per_target for row in result.rows} == pytest.approx(
        {row: loss for row, (loss, _) in expected.items()}, rel=1e-4, abs=1e-5
    )
    parts = sorted((loss * count / targets for loss, count in expected.values()), reverse=True)
    assert [row.loss for row in result.rows] == pytest.approx(parts, rel=1e-4, abs=1e-5)
    assert sum(row.loss for row in result.rows) == pytest.approx(result.logged["loss"], rel=1e-5)
    assert sum(row.tokens for row in result.rows) == result.logged["tokens"]


@pytest.mark.parametrize("task", TASKS)
def test_each_rows_loss_is_that_of_plain_pytorch(train, task):
    initial = train(task, learning_rate=0, max_steps=1)
    run = train(task, max_steps=3, lr_scheduler="constant")
    options = train.options(task)
    # Its schedule decays, so take the one step in which it has the full rate.
    model = reference.train(task, initial.model, options, steps=1)[0]
    tokenizer = reference.load(task, initial.model)[1]
    result = isotrain.replay(run, 2)
    assert (result.matches, result.first_step) == (True, 1)
    assert_losses(result, reference_losses(task, model, tokenizer, options, 2))


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        ("classification", {"workers": 2, "micro_batch_tokens": 20}),
        ("sft", {"workers": 2, "strategy": "fsdp", "gradient_checkpointing": True}),
        pytest.param("sft", {"workers": 3, "strategy": "zero3"}, marks=pytest.mark.full),
        pytest.param("causal-lm", {"workers": 2, "strategy": "zero2"}, marks=pytest.mark.full),
    ],
)
def test_the_losses_have_the_steps_own_weights_and_masks_on_any_layout(
    train, tmp_path, task, layout
):
    run = train(task, 0.3, max_steps=3, save_steps=2)
    model, tokenizer = reference.load(task, isotrain.export(run.checkpoint(2), tmp_path / "before"))

    def masks(place):
        seeds = scrambled(derive(0, "step", 3, "rows"), [place])
        return RowMasks(seeds, torch.device("cpu")).applied()

    result = isotrain.replay(run, 3, **layout)
    assert (result.verdict, result.first_step) == ("equal within rounding", 3)
    options = train.options(task)
    assert_losses(result, reference_losses(task, model.train(), tokenizer, options, 3, masks))


@pytest.mark.parametrize("family", ["xlnet", "mixtral"])
def test_where_dropout_is_drawn_by_micro_batch_the_losses_still_add_up(train, tmp_path, family):
    task, head, tokenizer = "classification", "SequenceClassification", word_tokenizer()
    settings = {"pad_token_id": 0, "num_labels": 3}
    if family == "mixtral":
        task, head, tokenizer = "sft", "CausalLM", text_tokenizer()
        settings = {"router_jitter_noise": 0.001, "max_position_embeddings": 64}
    for part in (families.build(family, head, 0.3, **settings), tokenizer):
        part.save_pretrained(tmp_path / "base")
    run = train(task, model=tmp_path / "base", max_steps=2)
    assert run.record["fixed_cut"]
    result = isotrain.replay(run, 2, workers=2)
    assert result.matches
    assert sum(row.loss for row in result.rows) == pytest.approx(run.column("loss")[1], rel=1e-5)


def test_balanced_classes_weigh_a_rows_part_and_not_its_own_loss(train, tmp_path):
    rows = make_rows("classification", 30)
    rows = [row for number, row in enumerate(rows) if row["label"] == "low" or number < 6]
    options = {"train_data": write_rows(tmp_path / "rows.jsonl", rows), "global_batch_size": 14}
    plain = isotrain.replay(train("classification", **options, max_steps=1), 1)
    run = train("classification", **options, max_steps=1, class_weights="balanced")
    own = {row.example: row.loss_per_target for row in plain.rows}
    for row in isotrain.replay(run, 1).rows:
        assert row.loss_per_target == pytest.approx(own[row.example])
        peers = 10 if rows[row.example]["label"] == "low" else 2
        assert row.loss == pytest.approx(own[row.example] / 3 / peers)


def words(text):
    return re.findall(r"w\d+", text)


def line_of(place):
    return int(place.rpartition("line ")[2])


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(origins, "BATCH_ROWS", 5)
    monkeypatch.setattr(origins, "_EXAMPLES_AT_ONCE", 4)


def test_places_hold_after_holding_out_and_skipping_rows_of_several_files(
    train, tmp_path, small_batches
):
    (tmp_path / "data").mkdir()
    expected = {}
    for name, numbers in (("a.csv", range(17)), ("b.csv", range(17, 36))):
        with (tmp_path / "data" / name).open("w") as file:
            writer, line = csv.writer(file), 2
            writer.writerow(["text", "label"])
            for n in numbers:
                text = f"w{n}\nw39" if n % 4 == 0 else f"w{n}" + " w38" * 20 * (n % 9 == 1)
                writer.writerow([text, "" if n % 7 == 3 else ["low", "top"][n % 2]])
                expected[f"w{n}"], line = f"{name}, line {line}", line + 1 + text.count("\n")
    options = {"eval_fraction": 0.25, "max_length": 8, "overlong": "drop", "global_batch_size": 50}
    run = train("classification", train_data=tmp_path / "data", max_steps=1, **options)
    rows = isotrain.replay(run, 1).rows
    assert 15 < len(rows) < 25
    assert all(row.place.endswith(expected[words(row.excerpt)[0]]) for row in rows)
    assert not any(row.last_place for row in rows)


def test_a_chat_that_gives_several_examples_is_the_place_of_each(train, tmp_path, small_batches):
    def chat(n):
        turns = [("user", "w39"), ("assistant", f"w{n} w38")] * (1 + n % 3)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    # It rewrites earlier answers, so each answer needs an example of its own.
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' and not loop.last %}w37"
        "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    data = write_rows(tmp_path / "chats.jsonl", map(chat, range(12)))
    run = train("sft", train_data=data, chat_template=template, global_batch_size=50, max_steps=1)
    rows = isotrain.replay(run, 1).rows
    assert len(rows) == 24
    assert all(f"⟦w{line_of(row.place) - 1} w38" in row.excerpt for row in rows)


def test_a_sentence_that_is_split_is_the_place_of_each_part(train, tmp_path, small_batches):
    sentences = [{"tokens": [f"w{n}"] * n, "tags": ["B-x", *["O"] * (n - 1)]} for n in range(1, 12)]
    data = write_rows(tmp_path / "words.jsonl", sentences)
    options = {"max_length": 6, "global_batch_size": 50, "max_steps": 1}
    rows = isotrain.replay(train("token-classification", train_data=data, **options), 1).rows
    assert len(rows) == 21
    assert all(set(words(row.excerpt)) == {f"w{line_of(row.place)}"} for row in rows)


def test_a_block_names_the_first_and_the_last_text_in_it(train, tmp_path, small_batches):
    lengths = [3, 0, 25, 1, 1, 9, 10, 0, 0, 4, 2, 30, 3]
    texts = [{"text": " ".join([f"w{n}"] * length)} for n, length in enumerate(lengths)]
    data = write_rows(tmp_path / "texts.jsonl", texts)
    run = train("causal-lm", train_data=data, global_batch_size=50, max_steps=1)
    lines = np.repeat(np.arange(1, 14), [length and length + 1 for length in lengths])
    rows = isotrain.replay(run, 1).rows
    assert len(rows) == 9
    for row in rows:
        block = lines[row.example * 11 : row.example * 11 + 11]
        assert (line_of(row.place), line_of(row.last_place or row.place)) == (block[0], block[-1])
    assert "texts.jsonl, line 1 to line 3 " in invoke("replay", run.folder, "--step", 1).stdout


def test_the_row_behind_a_spike_comes_first(train, tmp_path):
    rows = make_rows("regression", 21)
    planted = int(RowOrder(21, 7, seed=0).rows_of(3)[4])
    rows[planted]["label"] = 99.5
    run = train("regression", train_data=write_rows(tmp_path / "rows.jsonl", rows), epochs=1)
    shown = invoke("replay", run.folder, "--step", 3)
    assert shown.exit_code == 0
    assert re.match(
        rf" *9\d\.\d%.*rows.jsonl, line {planted + 1} .*⟦99.5⟧$", shown.stdout.splitlines()[3]
    )
    found = json.loads(invoke("replay", run.folder, "--step", 3, "--json").stdout)
    assert (found["matches"], len(found["rows"])) == (True, 7)
    assert line_of(found["rows"][0]["place"]) == planted + 1


def test_an_excerpt_is_one_short_printable_line_that_keeps_the_target():
    assert excerpt("a\n\x1b[2J\u202eb -> ⟦x⟧") == "a \ufffd[2J\ufffdb -> ⟦x⟧"
    assert excerpt("a" * 500 + " -> ⟦label⟧") == "a" * 92 + "…⟦label⟧"
    assert excerpt("a" * 500 + "⟦" + "b" * 500) == "a" * 50 + "…⟦" + "b" * 47 + "…"
