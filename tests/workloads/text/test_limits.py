"""Long rows and wide tables: the same examples as before, in memory that the job needs."""

import csv
import json
import random
import tracemalloc
from contextlib import contextmanager

import pandas as pd
import pytest
import transformers

import isotrain
from isotrain.errors import InputError
from isotrain.workloads.text import tokenizing
from isotrain.workloads.text.tasks import words
from tests.support.tiny import make_rows, sentence, write_rows

WINDOW = 2048
LONG = sentence(random.Random(0), 9000)
QUESTION, ANSWER = {"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}
LONG_ROWS = {
    "classification": [{"text": LONG, "label": "low"}],
    "regression": [{"text": LONG[4:], "text_pair": LONG, "label": 1.5}],
    "token-classification": [{"tokens": ["w1", LONG.replace(" ", ".")], "tags": ["O", "B-x"]}],
    "causal-lm": [{"text": LONG}],
    "sft": [
        {"prompt": "w1", "completion": LONG},
        {"prompt": LONG, "completion": "w1"},
        {"prompt": [QUESTION, ANSWER, QUESTION], "completion": LONG},
    ],
}


@contextmanager
def peak_memory():
    """Yields a list, which gets the most bytes that Python held at once during the block."""
    peak = []
    tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


@pytest.fixture
def given_to_tokenizer(monkeypatch):
    """The characters of each call, which is what a tokenizer's own memory follows."""
    sizes = []

    def watch(owner, name):
        real = getattr(owner, name)

        def call(tokenizer, *texts, **options):
            sizes.append(len(json.dumps(texts)))
            return real(tokenizer, *texts, **options)

        monkeypatch.setattr(owner, name, call)

    watch(transformers.PreTrainedTokenizerBase, "__call__")
    watch(tokenizing, "_only_ids")  # It goes straight to the backend.
    return sizes


@pytest.mark.parametrize("task", LONG_ROWS)
def test_a_long_row_gives_the_same_results_from_small_windows(
    train, task, tmp_path, monkeypatch, given_to_tokenizer
):
    data = write_rows(tmp_path / "rows.jsonl", make_rows(task, 6) + LONG_ROWS[task])
    options = {"max_new_tokens": 2} if task in ("sft", "causal-lm") else {}

    def results(name):
        monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / name))
        run = train(task, train_data=data, max_steps=1, max_length=64)
        return run.record["fingerprints"], isotrain.predict(run.folder, data, **options)

    whole = results("whole")
    assert max(given_to_tokenizer) > len(LONG)
    given_to_tokenizer.clear()
    monkeypatch.setattr(tokenizing, "WINDOW_CHARACTERS", WINDOW)
    assert results("windows") == whole
    assert max(given_to_tokenizer) < 2 * WINDOW


def test_many_rows_go_to_the_tokenizer_in_groups(tiny, monkeypatch, given_to_tokenizer):
    monkeypatch.setattr(tokenizing, "WINDOW_CHARACTERS", WINDOW)
    rows = [{"text": LONG[n : n + 2000], "label": "ab"[n % 2]} for n in range(40)]
    isotrain.dry_run(model=tiny.model("bert"), train_data=rows)
    assert 2 * WINDOW < max(given_to_tokenizer) < 9 * WINDOW


def test_a_long_row_is_refused_by_its_line_without_being_read_to_its_end(
    tiny, tmp_path, given_to_tokenizer
):
    rows = [*make_rows("classification", 3), {"text": LONG * 100, "label": "low"}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(InputError, match="line 4: the row has over 20,000 tokens"):
        isotrain.dry_run(model=tiny.model("bert"), train_data=data, overlong="error")
    assert sum(given_to_tokenizer) < 3 * tokenizing.WINDOW_CHARACTERS  # One, and the next.


@pytest.mark.parametrize("spell", [list, " ".join, json.dumps, repr])
def test_a_row_of_too_many_words_is_refused_by_its_line(tiny, monkeypatch, spell):
    monkeypatch.setattr(words, "MAX_WORDS", 5)
    rows = [{"tokens": spell(["w1"] * n), "tags": spell(["B-x"] + ["O"] * (n - 1))} for n in (5, 6)]
    options = {"model": tiny.model("bert"), "task": "token-classification"}
    assert "1 rows make 1 examples" in isotrain.dry_run(train_data=rows[:1], **options)
    with pytest.raises(InputError, match="row 2: the row has more words or tags than the limit"):
        isotrain.dry_run(train_data=rows, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "frame"])
def test_unused_columns_are_not_held_in_memory(tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("isotrain.data.table._SAMPLE_CELLS", 5000)
    monkeypatch.setattr("isotrain.data.readers.grid._SAMPLE_CHARACTERS", 50_000)
    used = [
        {"the.text": row["text"], "label": row["label"]}
        for row in make_rows("classification", 1000)
    ]
    frame = pd.DataFrame([row | {f"c{n}": f"{n}.5" for n in range(200)} for row in used])
    data = frame if kind == "frame" else tmp_path / f"wide.{kind}"
    if kind == "csv":
        frame.to_csv(data, index=False, quoting=csv.QUOTE_MINIMAL)
    elif kind == "jsonl":
        frame.to_json(data, orient="records", lines=True)
    elif kind == "parquet":
        frame.to_parquet(data)

    def described(rows):
        return isotrain.dry_run(model=tiny.model("bert"), train_data=rows).partition("Training:")[2]

    narrow = described(used)
    with peak_memory() as peak:
        assert described(data) == narrow
    # As Python strings, the cells would take 50 bytes each.
    assert peak[0] < 25 * frame.size
