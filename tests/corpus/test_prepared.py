import json
import pickle
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from isotrain.corpus.finding import is_corpus, open_corpus
from isotrain.data.cache import Encoded, cached
from isotrain.errors import InputError
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from tests.support.corpora import flipped, random_ids, read_all, write_corpus
from tests.support.tiny import text_tokenizer, word_tokenizer

IDS = random_ids(1000)


@pytest.fixture
def folder(opened, tokenizer, tmp_path):
    return write_corpus(tmp_path / "corpus", IDS, tokenizer, cuts=[300, 301, 429])


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("size", [2, 7, 10, 111, 333, 499, 2000])
def test_blocks_are_those_that_the_task_cuts(opened, tokenizer, tmp_path, size, dtype):
    task = SimpleNamespace(settings=SimpleNamespace(max_length=size))
    documents = [Encoded([{"input_ids": IDS.tolist()}])]
    expected = cached(
        size, {"input_ids": "<i4"}, lambda: CausalLanguageModel.regroup(task, documents)
    )
    folder = write_corpus(tmp_path / "corpus", IDS, tokenizer, [5, 5, 6, 134, 700], dtype)
    blocks, rows = opened(folder).blocks(size), np.arange(len(expected))[::-1]
    assert len(blocks) == len(expected)
    for name in ("examples", "tokens", "weight", "highest_token", "dtypes"):
        assert getattr(blocks.summary, name) == getattr(expected.summary, name)
    np.testing.assert_array_equal(blocks.lengths(rows), expected.lengths(rows), strict=True)
    np.testing.assert_equal(blocks.target_counts(rows), expected.target_counts(rows))
    np.testing.assert_equal(blocks.read(rows), expected.read(rows))
    assert blocks.read(rows)[0]["input_ids"].dtype == np.int32
    assert blocks.used_tokens() >= expected.used_tokens()


def test_the_hash_follows_content_and_block_size_only(opened, folder, tokenizer, tmp_path):
    def hashed(source, size=10):
        return opened(source).blocks(size).summary.content_hash

    cuts, changed = [300, 301, 429], np.concatenate([IDS[:-1], IDS[-1:] + 1])
    moved = write_corpus(tmp_path / "moved", IDS, tokenizer, cuts, made_from={"rows": "other"})
    other = write_corpus(tmp_path / "other", changed, tokenizer, cuts)
    assert hashed(moved) == hashed(folder) == hashed(folder / "*.bin")
    parts = [part.summary.content_hash for part in opened(folder).blocks(10).split(0.5)]
    assert len({hashed(folder), hashed(folder, 20), hashed(other), *parts}) == 5


@pytest.mark.parametrize(("fraction", "held"), [(0.1, 14), (1e-9, 1), (0.9999, 142)])
def test_the_end_is_held_out(opened, folder, fraction, held):
    head, tail = opened(folder).blocks(7).split(fraction)
    assert (len(head), len(tail)) == (143 - held, held)
    assert read_all(head) + read_all(tail) == IDS.tolist()
    assert head.summary.tokens + tail.summary.tokens == 1000
    with pytest.raises(IndexError):
        head.read(np.array([len(head)]))
    with pytest.raises(InputError, match=r"1 block of 1,000 tokens.*Lower --max-length"):
        opened(folder).blocks(1000).split(fraction)


def test_only_a_large_corpus_is_shuffled_by_spans(opened, tokenizer, tmp_path):
    small = write_corpus(tmp_path / "small", random_ids(256 * 64), tokenizer, cuts=range(1, 50))
    large = write_corpus(tmp_path / "large", random_ids(257 * 64), tokenizer)
    assert opened(small).blocks(10).span_rows is None
    assert [opened(large).blocks(size).span_rows for size in (10, 100)] == [6, 1]


def test_ten_billion_tokens_open_in_little_memory(tokenizer, tmp_path):
    folder = write_corpus(tmp_path / "corpus", np.zeros(2**20), tokenizer)
    stored = json.loads((folder / "manifest.json").read_text())
    stored["shards"][0]["tokens"] *= 10_000
    stored["shards"][0]["checksums"] *= 10_000
    (folder / "manifest.json").write_text(json.dumps(stored))
    with (folder / "00000.bin").open("r+b") as file:
        file.truncate(2**21 * 10_000)  # It is sparse.
    tracemalloc.start()
    try:
        _, tail = open_corpus(folder, tokenizer, None, print).blocks(1024).split(0.01)
        (last,) = tail.read(np.array([len(tail) - 1]))
        assert tail.summary.tokens == 2**20 * 100
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
        shutil.rmtree(folder)
    assert last["input_ids"].tolist() == [0] * 1024
    assert len(pickle.dumps(tail)) < 50_000


def test_damage_names_the_shard_even_after_the_page_was_read(opened, folder):
    blocks, shard = opened(folder).blocks(10), folder / "00003.bin"
    assert read_all(blocks) == IDS.tolist()
    shard.with_name("new").write_bytes(flipped(shard.read_bytes(), 130))
    shard.with_name("new").replace(shard)
    for reader in (blocks, pickle.loads(pickle.dumps(blocks))):
        assert reader.read(np.array([44]))[0]["input_ids"].tolist() == IDS[440:450].tolist()
        with pytest.raises(InputError, match=r"00003.bin is damaged or has changed: bytes 128 to"):
            reader.read(np.array([53]))


def test_a_worker_that_cannot_see_the_folder_says_so(opened, folder):
    sent = pickle.dumps(opened(folder).blocks(10))
    shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"can't find the shard .*00000.bin.*all nodes share"):
        read_all(pickle.loads(sent))


def test_a_missing_or_short_shard_is_found_before_training(opened, folder, tmp_path):
    shard = folder / "00003.bin"
    shard.rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"00003.bin is missing"):
        opened(folder)
    shard.symlink_to(tmp_path / "elsewhere")  # As in the hub's cache.
    assert read_all(opened(folder).blocks(10)) == IDS.tolist()
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(InputError, match=r"00003.bin has 1,140 bytes, not 1,142"):
        opened(folder)


def test_an_unfinished_corpus_is_refused(opened, folder):
    (folder / "UNFINISHED").touch()
    assert len(opened(folder).blocks(10)) == 100
    (folder / "manifest.json").unlink()
    assert is_corpus(folder)
    with pytest.raises(InputError, match=r"unfinished.*run the same command again"):
        opened(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('format": 1', 'format": 2'), "format 2.*Upgrade isotrain"),
        (lambda text: text[:-9], "manifest.json is damaged"),
        (lambda text: text.replace("<u2", "<f2"), "damaged at dtype"),
        (lambda text: text.replace('"tokens": 300', '"tokens": 30'), "checksums of 00000.bin"),
        (lambda text: "[]", r"not written by `isotrain prepare`.*\*\.bin"),
    ],
)
def test_a_bad_manifest_is_refused(opened, folder, change, message):
    (folder / "manifest.json").write_text(change((folder / "manifest.json").read_text()))
    assert is_corpus(folder)
    with pytest.raises(InputError, match=message):
        opened(folder)


def test_the_tokenizer_may_only_have_gained_tokens(opened, folder, tmp_path):
    grown = text_tokenizer()
    grown.add_tokens(["<new>"])
    assert opened(folder, tokenizer=grown).notes == []
    grown.eos_token = "<turn>"
    assert "end with '<end>', but" in opened(folder, tokenizer=grown).notes[0]
    with pytest.raises(InputError, match=r"prepared with the tokenizer tiny.*--tokenizer"):
        opened(folder, tokenizer=word_tokenizer())
    with pytest.raises(InputError, match="prepared with the tokenizer"):
        opened(write_corpus(tmp_path / "grown", IDS, grown))


def test_a_corpus_has_no_splits_and_joins_no_list(opened, folder):
    with pytest.raises(InputError, match="has no splits"):
        opened(folder, "validation")
    with pytest.raises(InputError, match="give each as --mix"):
        opened([folder, folder])
