import multiprocessing
import pickle
import threading
from collections import Counter

import fsspec
import numpy as np
import pytest

import isotrain
from isotrain.corpus.finding import is_corpus
from isotrain.corpus.page_cache import SIZE_VARIABLE, size_advice
from isotrain.errors import InputError, RunError
from tests.support import counting  # noqa: F401  # It registers counted://.
from tests.support.corpora import flipped, random_ids, read_all, write_corpus
from tests.support.runs import wait_until
from tests.support.servers import guarded_files

IDS = random_ids(1280)
PAGE_BYTES = 128


@pytest.fixture
def url(opened, tokenizer, tmp_path):
    """Twenty pages, in a store that is not a disk."""
    yield write_corpus(url := f"memory://{tmp_path.name}", IDS, tokenizer, cuts=[640])
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def fetches(monkeypatch):
    """The name and the first byte of each page that is fetched."""
    store, seen = type(fsspec.filesystem("memory")), []

    def cat_file(self, path, start=None, end=None, real=store.cat_file):
        if path.endswith(".bin") and end and end - start == PAGE_BYTES:
            seen.append((path.rpartition("/")[2], start))
        return real(self, path, start, end)

    monkeypatch.setattr(store, "cat_file", cat_file)
    return seen


def cached_pages(tmp_path):
    return sorted(tmp_path.glob("cache/corpus/pages/*"))


def test_only_needed_pages_are_fetched_and_ahead_of_time(opened, url, fetches, tmp_path):
    blocks, rows = opened(url).blocks(10), np.array([6, 7, 127])
    assert fetches == []
    blocks.fetch_ahead(rows)
    wait_until(lambda: len(cached_pages(tmp_path)) == 3)
    for reader in (blocks, pickle.loads(pickle.dumps(blocks))):
        np.testing.assert_equal(
            [r["input_ids"] for r in reader.read(rows)], IDS.reshape(-1, 10)[rows]
        )
    assert sorted(fetches) == [("00000.bin", 0), ("00000.bin", 128), ("00001.bin", 1152)]


def test_closing_stops_the_fetches_that_have_not_begun(opened, url, monkeypatch, tmp_path):
    blocks, go, before = opened(url).blocks(10), threading.Event(), set(threading.enumerate())
    store = type(fsspec.filesystem("memory"))
    monkeypatch.setattr(
        store, "cat_file", lambda *a, real=store.cat_file, **k: go.wait() and real(*a, **k)
    )
    blocks.fetch_ahead(np.arange(128))
    blocks.close()
    go.set()
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert len(cached_pages(tmp_path)) <= 8
    assert read_all(blocks) == IDS.tolist()


@pytest.mark.parametrize("pages", [0, 1, 6])
def test_a_small_cache_keeps_its_bound_and_gives_the_right_tokens(
    opened, url, monkeypatch, tmp_path, pages
):
    monkeypatch.setenv(SIZE_VARIABLE, str(pages * PAGE_BYTES / 2**30))
    corpus = opened(url)
    assert SIZE_VARIABLE in size_advice([corpus.stream])[0]
    blocks, most = corpus.blocks(40), 0
    for rows in np.random.default_rng(0).permutation(32).reshape(-1, 4):
        blocks.fetch_ahead(rows)
        np.testing.assert_equal(
            [r["input_ids"] for r in blocks.read(rows)], IDS.reshape(-1, 40)[rows]
        )
        most = max(most, len(cached_pages(tmp_path)))
    assert pages - 1 <= most <= pages


def test_the_advice_counts_a_whole_mixture_and_is_not_remembered(
    opened, url, tiny, tokenizer, monkeypatch, tmp_path
):
    def warns(pages, **data):
        monkeypatch.setenv(SIZE_VARIABLE, str(pages * PAGE_BYTES / 2**30))
        return SIZE_VARIABLE in isotrain.dry_run(model=tiny.model("gpt2"), **data)

    other = write_corpus(f"{url}/other", IDS[::-1], tokenizer)
    assert not warns(30, train_data=other)
    assert warns(30, mix={url: 1, other: 1})
    assert not warns(1, train_data=tiny.data("causal-lm"), eval_data=other)
    # Files on a disk have versions, so the reading of these is remembered.
    folder = write_corpus(tmp_path / "corpus", IDS, tokenizer)
    data = {"train_data": f"counted://{folder}", "eval_data": tiny.data("causal-lm")}
    assert [warns(pages, **data) for pages in (1, 30, 1)] == [True, False, True]


def test_a_bad_bound_or_cache_folder_is_explained(opened, url, monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    with pytest.raises(RunError, match=r"Can't keep pages.*ISOTRAIN_CACHE"):
        read_all(opened(url).blocks(10))
    monkeypatch.setenv(SIZE_VARIABLE, "8GB")
    with pytest.raises(InputError, match="Set it to a number of GiB"):
        opened(url)


def test_a_damaged_copy_in_the_cache_is_fetched_again(opened, url, fetches, tmp_path):
    assert read_all(opened(url).blocks(10)) == IDS.tolist()
    first, second, *_ = cached_pages(tmp_path)
    first.write_bytes(flipped(first.read_bytes(), 3))
    second.write_bytes(b"")
    assert read_all(opened(url).blocks(10)) == IDS.tolist()
    assert len(fetches) == 22


def test_a_damaged_remote_page_is_named_and_not_kept(opened, url, tmp_path):
    blocks, store = opened(url).blocks(10), fsspec.filesystem("memory")
    store.pipe_file(f"{url}/00001.bin", flipped(store.cat_file(f"{url}/00001.bin"), 0))
    blocks.fetch_ahead(np.array([64]))
    with pytest.raises(InputError, match=f"{url}/00001.bin is damaged"):
        blocks.read(np.array([64]))
    assert cached_pages(tmp_path) == []


def test_a_web_server_with_a_login_serves_both_kinds(opened, tokenizer, tmp_path):
    write_corpus(tmp_path / "corpus", IDS[:200], tokenizer)
    with guarded_files(tmp_path, ["open-sesame"]) as host:
        folder = f"http://user:open-sesame@{host}/corpus"
        for source in (folder, f"http://{host}/corpus/00000.bin?token=open-sesame"):
            assert is_corpus(source)
            corpus = opened(source)
            assert read_all(blocks := corpus.blocks(10)) == IDS[:200].tolist()
            assert "sesame" not in str([corpus.name, corpus.notes, corpus.manifest, blocks.summary])


def test_a_page_is_asked_for_again_if_a_web_server_is_busy(opened, tokenizer, tmp_path):
    write_corpus(tmp_path / "corpus", IDS[:200], tokenizer, shard_sizes=(200,))
    with guarded_files(tmp_path, ["open-sesame"], failures := []) as host:
        blocks = opened(f"http://user:open-sesame@{host}/corpus").blocks(10)
        failures += [503, 429]
        assert read_all(blocks) == IDS[:200].tolist()
    assert not failures


def read_in_own_order(blocks, seed):
    for rows in np.random.default_rng(seed).permutation(32).reshape(-1, 4):
        blocks.fetch_ahead(rows)
        np.testing.assert_equal(
            [r["input_ids"] for r in blocks.read(rows)], IDS.reshape(-1, 40)[rows]
        )


@pytest.mark.slow
@pytest.mark.parametrize("pages", [4, 100])
def test_processes_share_the_cache_of_a_flaky_s3(opened, tokenizer, monkeypatch, tmp_path, pages):
    from tests.support import s3

    monkeypatch.setenv(SIZE_VARIABLE, str(pages * PAGE_BYTES / 2**30))
    failures = [s3.error(503, "SlowDown")] * 2
    with s3.bucket() as bucket:
        url = write_corpus(f"{bucket}/corpus", IDS, tokenizer, cuts=[640])
        assert is_corpus(url)
        blocks = opened(url).blocks(40)
        start = multiprocessing.get_context("fork").Process
        readers = [start(target=read_in_own_order, args=(blocks, seed)) for seed in range(3)]
        with s3.intercepted(lambda _, serve: failures.pop() if failures else serve()) as seen:
            for reader in readers:
                reader.start()
            for reader in readers:
                reader.join()
    assert [reader.exitcode for reader in readers] == [0, 0, 0]
    assert not failures
    assert 0 < len(cached_pages(tmp_path)) <= pages
    served = Counter(
        (ask.path, ask.headers["Range"]) for ask, answer in seen if answer.status_code == 206
    )
    assert len(served) == 20
    assert (max(served.values()) == 1) == (pages == 100)
