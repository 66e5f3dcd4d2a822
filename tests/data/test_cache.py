import shutil

import numpy as np
import pytest

import isotrain
from isotrain.data.cache import Encoded, cached
from isotrain.workloads.text.tasks.sequence import SequenceTask

DTYPES = {"input_ids": "<i4"}


def batches():
    yield Encoded([{"input_ids": [1, 2, 3]}, {"input_ids": [4]}], [2, 0.5], rows_used=2)
    yield Encoded()
    yield Encoded([{"input_ids": [5, 6]}], [1], rows_used=1)


def contents(cache):
    return [(row["input_ids"].tolist(), row["weight"]) for row in cache.read(np.array([2, 0, 1]))]


def test_rows_are_read_back_in_any_order(tmp_path):
    cache = cached(str(tmp_path), DTYPES, batches)
    assert contents(cache) == [([5, 6], 1), ([1, 2, 3], 2), ([4], 0.5)]
    assert cache.lengths(np.arange(3)).tolist() == [3, 1, 2]


def test_a_cut_off_or_interrupted_cache_is_built_again(tmp_path):
    def interrupted():
        yield next(batches())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(str(tmp_path), DTYPES, interrupted)
    cache = cached(str(tmp_path), DTYPES, batches)
    expected = contents(cache)
    (cache.folder / "input_ids.values").write_bytes(b"1234")
    assert contents(cached(str(tmp_path), DTYPES, batches)) == expected


def test_the_key_is_the_content_and_the_tokenizer(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    calls, real = [], SequenceTask.encode_labelled
    monkeypatch.setattr(
        SequenceTask, "encode_labelled", lambda *a, **k: calls.append(1) or real(*a, **k)
    )

    def tokenised(data, family="bert", **options):
        calls.clear()
        isotrain.dry_run(model=tiny.model(family), train_data=data, **options)
        return bool(calls)

    data = shutil.copy(tiny.data("classification"), tmp_path / "rows.jsonl")
    assert tokenised(data)
    assert not tokenised(shutil.copy(data, tmp_path / "copy.jsonl"))
    assert tokenised(data, "gpt2")
    assert tokenised(data, max_length=9)
    data.write_text(data.read_text().replace("w1 ", "w2 "))
    assert tokenised(data)
