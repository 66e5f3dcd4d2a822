"""Whole runs on corpora, against the same text as raw files and against each other."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from isotrain.corpus.page_cache import SIZE_VARIABLE
from isotrain.engine.order import Shuffle
from isotrain.errors import InputError, WorkerLostError
from tests.support.corpora import random_ids, use_small_pages, write_corpus
from tests.support.runs import assert_same_run, before_the_job, killed_once_at, rewind

LARGE = random_ids(600 * 64 + 30)
"""With pages of 64 tokens, it is shuffled by spans, in two windows."""
RECIPE = {"dropout": 0.3, "max_steps": 8, "save_steps": 2, "eval_fraction": 0.002}


def ids_of(path, tokenizer):
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    return [n for ids in tokenizer(texts)["input_ids"] for n in (*ids, tokenizer.eos_token_id)]


@pytest.fixture
def large(tokenizer, tmp_path, monkeypatch):
    use_small_pages(monkeypatch, 64)
    return lambda location=tmp_path / "large": write_corpus(location, LARGE, tokenizer, [999, 9999])


def test_a_small_corpus_trains_as_its_raw_files_do(train, tiny, tokenizer, tmp_path):
    raw = {"train": tiny.data("causal-lm"), "val": tiny.data("causal-lm", 5, seed=1)}
    (flat := tmp_path / "flat").mkdir()
    for split, path in raw.items():
        write_corpus(tmp_path / split, ids_of(path, tokenizer), tokenizer, cuts=[17])
        np.array(ids_of(path, tokenizer), np.uint16).tofile(flat / f"{split}.bin")
    options = {"dropout": 0.3, "max_steps": 9}
    expected = train("causal-lm", eval_data=raw["val"], **options)
    for data in (
        {"train_data": tmp_path / "train", "eval_data": tmp_path / "val"},
        {"train_data": flat, "eval_split": "val"},
    ):
        run = train("causal-lm", **data, **options)
        assert run.model_bytes == expected.model_bytes
        assert run.column("eval_loss") == expected.column("eval_loss") != []


def test_a_large_corpus_gives_the_blocks_of_its_order_on_any_workers(train, tiny, large):
    options = {"train_data": large(), "max_steps": 4, "seed": 3}
    one = train("causal-lm", **options)
    assert_same_run(train("causal-lm", **options, workers=2), one)
    rows = Shuffle(-(-len(LARGE) // 11), seed=3, span_rows=5).at(np.arange(7), 0)
    batch = torch.tensor(np.stack([LARGE[row * 11 :][:11] for row in rows]))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model("gpt2"))
    assert one.column("loss")[0] == pytest.approx(model(batch, labels=batch).loss.item(), abs=1e-5)


def test_a_resume_accepts_a_moved_corpus_and_refuses_a_changed_one(train, tokenizer, tmp_path):
    (file := tmp_path / "train.bin").write_bytes(LARGE[:500].astype("<u2"))
    options = {"train_data": file, "max_steps": 4, "save_steps": 2}
    run = train("causal-lm", **options)
    expected, moved = run.model_bytes, write_corpus(tmp_path / "moved", LARGE[:500], tokenizer)
    file.write_bytes(LARGE[1:501].astype("<u2"))
    with pytest.raises(InputError, match=r"training data|--train-data"):
        train("causal-lm", **options, output_dir=rewind(run, 2).folder)
    resumed = train("causal-lm", **options | {"train_data": moved}, output_dir=run.folder)
    assert resumed.model_bytes == expected


def test_a_mixture_of_remote_corpora_trains_as_local_ones_do(train, large, tokenizer, tmp_path):
    def on(place):
        small = write_corpus(place(f"{tmp_path}/small"), LARGE[:-999:-1], tokenizer)
        mix = {str(large(place(f"{tmp_path}/large"))): 7, str(small): 3}
        return train("causal-lm", train_data=None, mix=mix, max_steps=3)

    assert on("memory://{}".format).model_bytes == on(Path).model_bytes


@pytest.mark.slow
def test_a_run_on_s3_survives_a_kill_and_fetches_few_pages(train, large, tmp_path, monkeypatch):
    from tests.support import s3

    options = RECIPE | {"exact": True}
    expected = train("causal-lm", train_data=large(), **options)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(SIZE_VARIABLE, "0.001")
    with s3.bucket() as bucket:
        options |= {"train_data": large(f"{bucket}/large"), "output_dir": tmp_path / "killed"}
        with s3.intercepted() as seen:
            with monkeypatch.context() as patch:
                before_the_job(patch, killed_once_at(6, tmp_path / "marker"))
                with pytest.raises(WorkerLostError):
                    train("causal-lm", **options, workers=2)
            run = train("causal-lm", **options)
    assert run.record["layouts"][1]["first_step"] > 1
    assert run.model_bytes == expected.model_bytes
    assert run.column("eval_loss") == expected.column("eval_loss") != []
    pages = [(ask.path, ask.headers["Range"]) for ask, _ in seen if ask.path.endswith(".bin")]
    assert 50 < len(pages) == len(set(pages)) < 150


@pytest.mark.full
def test_nodes_of_a_ray_cluster_read_the_corpus_themselves(cluster, train, large):
    options = RECIPE | {"train_data": large()}
    run = train("causal-lm", address=cluster.address, workers=2, **options)
    assert [(use["launcher"], use["workers"]) for use in run.record["layouts"]] == [("ray", 2)]
    assert_same_run(run, train("causal-lm", **options))


def test_documents_that_end_with_another_token_cant_be_kept_apart(train, tokenizer, tmp_path):
    other = copy.deepcopy(tokenizer)
    other.eos_token = other.convert_ids_to_tokens(7)
    corpus = write_corpus(tmp_path / "corpus", random_ids(100), other)
    with pytest.raises(InputError, match="end with another token"):
        train("causal-lm", train_data=corpus, document_attention=True)
