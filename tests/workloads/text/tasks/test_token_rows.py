import csv

import numpy as np
import pandas as pd
import pytest
import transformers

import isotrain
from isotrain import InputError
from isotrain.config.commands import TrainOptions
from isotrain.config.layout import Placement
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workloads.text.inputs import open_inputs
from isotrain.workloads.text.tokenized import tokenize_all
from tests.support import reference
from tests.support.promise import assert_matches_a_plain_loop
from tests.support.tiny import make_rows, text_tokenizer, word_tokenizer, write_rows

GOOD = {"input_ids": [7, 8, 9, 10]}


def encode(model, rows, **options):
    """The task, its examples as lists, and what the user is told."""
    events = []
    settings = TrainOptions(model=model, train_data=rows, **options)
    inputs = open_inputs(settings, events.append)
    launcher = InProcessLauncher(Placement())
    cache = tokenize_all(inputs, launcher, settings, events.append).train[""]
    examples = [
        {name: values.tolist() for name, values in example.items() if name != "weight"}
        for example in cache.read(np.arange(len(cache)))
    ]
    return inputs.task, examples, " ".join(map(str, events))


def answers(count=9):
    return reference.examples("sft", make_rows("sft", count), text_tokenizer(True), None)


def padded(row, left=0, right=0):
    fill = {"input_ids": 0, "labels": -100, "attention_mask": 0}
    row = row | {"attention_mask": [1] * len(row["input_ids"])}
    return {name: [fill[name]] * left + row[name] + [fill[name]] * right for name in row}


@pytest.mark.parametrize(("task", "labels"), [(None, True), (None, False), ("sft", True)])
def test_training_and_evaluation_follow_the_stock_loss(train, tmp_path, task, labels):
    rows = answers() if labels else [{"input_ids": row["input_ids"]} for row in answers()]
    given = [padded(row, number % 2, number % 3) for number, row in enumerate(rows)]
    path = write_rows(tmp_path / "tokens.jsonl", given)
    batch = reference.collate([{"labels": row["input_ids"]} | row for row in rows])
    run = assert_matches_a_plain_loop(
        train.options("sft", train_data=path, task=task),
        transformers.AutoModelForCausalLM,
        lambda model, *_: model(**batch).loss,
        steps=2,
    )
    assert run.record["recipe"]["task"] == (task or "causal-lm")
    scores, (model, _) = isotrain.evaluate(run, path), reference.load("sft", run.model)
    assert scores["loss"] == pytest.approx(model(**batch).loss.item(), abs=1e-5)
    assert scores["tokens"] == (batch["labels"][:, 1:] != -100).sum()


def test_every_kind_of_source_gives_the_same_examples(tiny, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = answers()
    frame = pd.DataFrame([{name: np.array(row[name], float) for name in row} for row in rows])
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    dataset = datasets.Dataset.from_list(rows).with_format("torch")
    files = [write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "rows.parquet"]
    for source in (rows, frame, dataset, *files):
        assert encode(tiny.model("llama"), source)[1] == rows


def test_a_long_row_is_cut_into_blocks_and_rows_are_never_joined(tiny):
    ids = list(range(7, 17))
    rows = [{"input_ids": ids}, {"input_ids": []}, {"input_ids": [5]}, {"input_ids": ids[:5]}]
    _, examples, said = encode(tiny.model("gpt2"), rows, max_length=4)
    assert [e["input_ids"] for e in examples] == [ids[:4], ids[4:8], ids[8:], ids[:4]]
    assert "2 rows cut into blocks of --max-length 4 (first: the list, row 1)" in said
    assert "2 rows skipped for having no token to learn (first: the list, row 2)" in said
    long_prompt = [{"input_ids": ids, "labels": [-100] * 7 + ids[7:]}]
    assert encode(tiny.model("gpt2"), long_prompt, max_length=4)[1] == [
        {"input_ids": ids[4:8], "labels": [-100, -100, -100, ids[7]]},
        {"input_ids": ids[8:], "labels": ids[8:]},
    ]


def test_under_sft_overlong_applies(tiny):
    ids, options = list(range(7, 13)), {"task": "sft", "max_length": 4}
    rows = [GOOD | {"labels": GOOD["input_ids"]}, {"input_ids": ids, "labels": ids}]
    rows.append({"input_ids": ids, "labels": [-100] * 4 + ids[4:]})
    _, examples, said = encode(tiny.model("llama"), rows, **options)
    assert examples == rows[:1] * 2
    assert "1 row cut to 4 tokens (the list, row 2)" in said
    assert "no answer within --max-length 4 (the list, row 3)" in said
    assert encode(tiny.model("llama"), rows, overlong="drop", **options)[1] == rows[:1]
    with pytest.raises(InputError, match="row 2: the row has 6 tokens"):
        encode(tiny.model("llama"), rows, overlong="error", **options)
    assert "prompts are learnt too" in encode(tiny.model("llama"), [GOOD], **options)[2]


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ({"input_ids": [7, -100, 9, 10]}, "input_ids holds -100. A token can't be negative"),
        ({"input_ids": [7, 8.5, 9, 10]}, "holds 8.5, which is not a whole number"),
        ({"input_ids": [7, None, 9, 10]}, "holds None, which is not a whole number"),
        ({"input_ids": [[7, 8, 9, 10]]}, "Give one flat list"),
        ({"input_ids": [7, 8, 9, 97]}, "holds 97. The model's tokens end at 96"),
        ({"input_ids": [7, 8, 9, 2**32 + 7]}, "The model's tokens end at 96"),
        ({"input_ids": [7, 8, 9, 2**70]}, "The model's tokens end at 96"),
        ({"input_ids": 7}, "input_ids holds 7. Give a number for each token"),
        ({"labels": [7, 8, 9, 97]}, "labels holds 97"),
        ({"labels": [-1, 8, 9, 10]}, "labels holds -1.*with -100"),
        ({"labels": [8, 9, 10]}, "input_ids has 4 entries and labels has 3"),
        ({"labels": None}, "input_ids has 4 entries and labels has 0"),
        ({"labels": [8, 9, 10, 11]}, "the labels are shifted already"),
        ({"labels": [-100, -100, 10, -100]}, "the labels are shifted already"),
        ({"attention_mask": [1, 1, 2, 2]}, "attention_mask holds 2. Give numbers from 0 to 1"),
        ({"attention_mask": [1]}, "attention_mask has 1"),
    ],
)
def test_a_bad_cell_names_its_row(tiny, bad, complaint):
    good = GOOD | {"labels": GOOD["input_ids"], "attention_mask": [1] * 4}
    with pytest.raises(InputError, match=f"the list, row 2: .*{complaint}"):
        encode(tiny.model("gpt2"), [good, good | bad])


@pytest.mark.parametrize("written", ["[7, 8, 9]", "[ 7  8  9]", "7 8 9", "tensor([7, 8, 9])"])
@pytest.mark.parametrize("columns", [["input_ids"], ["input_ids", "labels"]])
def test_lists_in_a_csv_file_are_not_learnt_as_text(tiny, tmp_path, written, columns):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *[[written] * len(columns)] * 3])
    with pytest.raises(InputError, match=r"line 2: input_ids holds text.*JSON Lines or Parquet"):
        encode(tiny.model("gpt2"), tmp_path / "rows.csv")


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        ({"input_ids": [7, 8, 0, 0]}, "looks like padding"),
        ({"input_ids": [0, 0, 7, 8], "labels": [-100, -100, 7, 8]}, "looks like padding"),
        (GOOD | {"attention_mask": [1, 0, 1, 1]}, "tokens in the middle"),
        (GOOD | {"labels": [20, 21, 22, 23]}, "labels that are not the tokens"),
        ({"input_ids": [7, 8, 0, 0], "labels": [7, 8, 0, -100]}, None),
        ({"input_ids": [7, 8, 0, 0], "attention_mask": [1, 1, 1, 0]}, None),
        ({"input_ids": [7, 7, 7, 7], "labels": [7, 7, 7, 7]}, None),
    ],
)
def test_a_doubtful_row_gets_a_notice(tiny, row, notice):
    said = encode(tiny.model("gpt2"), [row])[2]
    assert notice in said if notice else "Training data:" not in said


@pytest.mark.parametrize(
    ("family", "more", "task", "columns"),
    [
        ("gpt2", {"text": "w1 w2"}, "causal-lm", ["text"]),
        ("gpt2", {"story": "w1 w2 w3 w4 w5"}, "causal-lm", ["story"]),
        ("llama", {"prompt": "w1", "completion": "w2"}, "sft", ["prompt", "completion"]),
        ("bert", {"text": "w1", "label": "a"}, "classification", ["text", "label"]),
        ("gpt2", {"id": 1, "topic": "a", "score": 0.5}, "causal-lm", ["input_ids"]),
        ("gpt2", {"label": GOOD["input_ids"]}, "causal-lm", ["input_ids", "label"]),
        ("gpt2", {"labels": 1}, "classification", ["input_ids", "labels"]),
        ("bert", {"label": 0.5}, "regression", ["input_ids", "label"]),
        ("bert-mlm", {"attention_mask": [1] * 4}, "masked-lm", ["input_ids", "attention_mask"]),
    ],
)
def test_text_beside_the_tokens_decides_the_task(tiny, family, more, task, columns):
    other = more | {name: 2 for name in ("label", "labels") if more.get(name) in ("a", 1)}
    found, _, said = encode(tiny.model(family), [GOOD | more, GOOD | other])
    assert (found.name, list(found.settings.columns.values())) == (task, columns)
    assert ("To read the tokens instead" in said) == ("input_ids" not in columns)


def test_ignoring_the_text_selects_the_tokens(tiny):
    rows = [GOOD | {"text": "w1 w2"}]
    assert encode(tiny.model("gpt2"), rows, ignore_columns=["text"])[1] == [GOOD]


@pytest.mark.parametrize(
    ("family", "task", "complaint"),
    [
        ("t5", "seq2seq", "which seq2seq can't train on. Give the rows as they were"),
        ("bert", "token-classification", "which token-classification can't train on"),
        ("llama", "dpo", "which dpo can't train on"),
        ("bert-mlm", "masked-lm", "hides tokens itself.*--ignore-columns labels"),
        ("bert", None, "Can't tell the task from the tokens"),
    ],
)
def test_other_tasks_refuse_tokens(tiny, family, task, complaint):
    with pytest.raises(InputError, match=complaint):
        encode(tiny.model(family), [GOOD | {"labels": [1, 2, 3, 4]}], task=task)


def test_an_encoders_tokens_give_the_examples_of_their_text(tiny):
    tokenizer, rows = word_tokenizer(), make_rows("regression", 12)
    pad = {"padding": "max_length", "max_length": 50}
    pairs = [
        {**tokenizer(row["text"], row["text_pair"], **pad), "label": row["label"]} for row in rows
    ]
    assert encode(tiny.model("bert"), pairs)[1] == encode(tiny.model("bert"), rows)[1]

    rows = make_rows("classification", 12)
    tokens = [{"input_ids": tokenizer(r["text"]).input_ids, "label": r["label"]} for r in rows]
    for family, options in [("bert", {}), ("bert-mlm", {"task": "masked-lm"})]:
        made, expected = (
            encode(tiny.model(family), data, max_length=8, **options)[1] for data in (tokens, rows)
        )
        assert made == expected


def test_each_table_of_a_run_is_read_by_its_own_columns(tiny):
    rows, texts = answers(), ["w1 w2", "w3"]
    for train_data, eval_data in [(rows, texts), (texts, rows)]:
        options = TrainOptions(model=tiny.model("gpt2"), train_data=train_data, eval_data=eval_data)
        inputs = open_inputs(options, print)
        caches = tokenize_all(inputs, InProcessLauncher(Placement()), options, print)
        tokens, text = [caches.train[""], caches.held_out[""]][:: 1 if train_data is rows else -1]
        batch = inputs.task.collate([*tokens.read(np.arange(1)), *text.read(np.arange(1))])
        learnt = [label for label in rows[0]["labels"] if label != -100]
        assert inputs.task.tokenizer.decode(batch["targets"][len(learnt) :]) == " w2<end>w3<end>"
        assert batch["targets"][: len(learnt)].tolist() == learnt


def test_tokenised_pairs_share_a_batch_with_single_texts(tiny):
    pair = GOOD | {"token_type_ids": [0, 0, 1, 1], "label": 0.5}
    task, (example,), _ = encode(tiny.model("bert"), [pair])
    batch = task.pad_inputs([{"input_ids": [2, 7, 3]}, example])
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0], [0, 0, 1, 1]]


def test_too_few_rows_to_hold_out_are_refused(train):
    with pytest.raises(InputError, match="Give more rows, or hold out more"):
        train("causal-lm", train_data=[GOOD], eval_fraction=0.1)


def test_a_run_on_tokens_replays_its_rows_and_predicts_from_text(train, tmp_path):
    # Row n has only the word n. Some blocks have no target, and some rows end in a lone token.
    rows = [{"input_ids": [7 + n] * length} for n, length in enumerate([9, 1, 12, 3, 5, 8])]
    rows = [row | {"labels": [-100] * 4 * (n == 2) + row["input_ids"][4 * (n == 2) :]}
            for n, row in enumerate(rows)]  # fmt: skip
    path = write_rows(tmp_path / "tokens.jsonl", rows)
    run = train("causal-lm", train_data=path, max_length=4, max_steps=1, global_batch_size=8)
    replayed = isotrain.replay(run, step=1)
    assert replayed.matches
    found = sorted((row.place, row.excerpt[:2]) for row in replayed.rows)
    assert found == [(f"{path}, line {n + 1}", f"w{n}") for n in [0, 0, 2, 2, 3, 4, 5, 5]]

    (tmp_path / "prompts.txt").write_text("w1 w2\n")
    model, tokenizer = reference.load("causal-lm", run.model)
    written = model.generate(**tokenizer("w1 w2", return_tensors="pt"), max_new_tokens=3)[0, 2:]
    for prompts in (["w1 w2"], tmp_path / "prompts.txt", [GOOD | {"text": "w1 w2"}]):
        (row,) = isotrain.predict(run, prompts, max_new_tokens=3)
        assert row["prediction"] == tokenizer.decode(written).removesuffix("<end>")
    with pytest.raises(InputError, match="prediction needs text"):
        isotrain.predict(run, [GOOD])
    both = [row | {"text": "w1"} for row in rows]
    assert isotrain.evaluate(run, both) == isotrain.evaluate(run, path)


def test_a_classifier_trained_on_tokenised_pairs_scores_their_text_alike(train):
    rows, tokenizer = make_rows("regression", 9), word_tokenizer()
    pairs = [{**tokenizer(row["text"], row["text_pair"]), "labels": row["label"]} for row in rows]
    run = train("regression", train_data=pairs, max_steps=1)
    assert isotrain.evaluate(run, rows) == isotrain.evaluate(run, pairs)
