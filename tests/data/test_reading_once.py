"""A run reads each byte of its data once, and a later run opens none of the files."""

import csv
import gzip
import json
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import isotrain
from isotrain.config.commands import TrainOptions
from isotrain.config.layout import Placement
from isotrain.data.readers import streamed
from isotrain.data.spool import Spool
from isotrain.errors import InputError
from isotrain.models.source import fetch
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workloads.text.data_reader import DataReader
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from tests.support import counting, photographs
from tests.support.runs import rewind
from tests.support.tables import save_workbook
from tests.support.tiny import make_rows, write_rows

ROWS = 3000


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def describe(tiny, data):
    """A dry run's notices, counts and first example. Reads are counted from its start."""

    def run(source, family="gpt2", **options):
        counting.watch(data)
        return isotrain.dry_run(**{"model": tiny.model(family)} | options, train_data=source)

    return run


@pytest.fixture
def checked_first(describe, data, monkeypatch):
    """The same with an empty cache, and with every file checked in full before it is used."""

    def run(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(streamed, "LARGE_BYTES", 2**60)
            patch.setenv("ISOTRAIN_CACHE", str(data.parent / f"cache-{os.urandom(4).hex()}"))
            return describe(*arguments, **options)

    return run


@pytest.fixture
def tokenised(monkeypatch):
    counts, real = [], CausalLanguageModel._encode_documents

    def _encode_documents(self, rows):
        counts.append(len(rows))
        return real(self, rows)

    monkeypatch.setattr(CausalLanguageModel, "_encode_documents", _encode_documents)
    return counts


def large_rows(task="causal-lm"):
    """Their bulk is in a column that isn't tokenised, and doesn't compress."""
    noise = random.Random(0)
    return [row | {"id": noise.randbytes(700).hex()} for row in make_rows(task, ROWS)]


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=1100)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".xlsx":
        save_workbook(path, rows=[[*rows[0]], *([*row.values()] for row in rows[:40])])
    elif path.suffix == ".txt":
        path.write_text("".join(f"{row['text']}\n{' ' * 1400}\n" for row in rows))
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode(), 1))
    else:
        write_rows(path, rows)
    return path


def rewrite(path, old, new):
    """As a careless tool might: in place, to the same size, and with the time put back."""
    before, (start, _, end) = path.stat(), path.read_bytes().rpartition(old)
    path.write_bytes(start + new + end)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt", "a.parquet"])
def test_a_corpus_is_checked_and_tokenised_in_one_pass_with_no_copy(
    describe, checked_first, data, monkeypatch, name
):
    size, kept, keep = save(data / name, large_rows()).stat().st_size, [0], Spool.keep

    def counted_keep(self, block):
        kept.append(len(block) * ((place := keep(self, block)) >= 0))
        return place

    monkeypatch.setattr(Spool, "keep", counted_keep)
    first = describe(url := f"counted://{data / name}")
    assert counting.read_bytes == {name: size}
    assert sum(kept) < 0.75 * size  # The third of the rows that show what each column holds.
    assert f"{ROWS:,} rows make" in first
    assert describe(url) == first
    assert not counting.opens
    assert checked_first(url) == first


@pytest.mark.parametrize(
    ("task", "family", "name"),
    [
        ("classification", "bert", "a.csv"),
        ("classification", "bert", "a.xlsx"),
        ("regression", "bert", "a.parquet"),
        ("token-classification", "bert", "a.jsonl.gz"),
        ("sft", "llama", "a.jsonl"),
    ],
)
@pytest.mark.parametrize("fraction", [0.1, pytest.param(None, marks=pytest.mark.slow)])
def test_labels_and_a_held_out_part_take_no_second_reading(
    describe, data, monkeypatch, task, family, name, fraction
):
    monkeypatch.setattr(streamed, "LARGE_BYTES", 1000)
    size = save(data / name, large_rows(task)[:300]).stat().st_size
    first = describe(url := f"counted://{data / name}", family, eval_fraction=fraction)
    assert f"Task: {task}" in first
    assert counting.read_bytes == {name: size}
    assert describe(url, family, eval_fraction=fraction) == first
    assert not counting.opens


def test_a_late_column_is_named_and_costs_no_second_pass(describe, checked_first, data, tokenised):
    rows = large_rows()
    size = write_rows(data / "a.jsonl", [*rows, rows[0] | {"extra": 1}]).stat().st_size
    found = describe(url := f"counted://{data}")
    assert (counting.read_bytes, sum(tokenised)) == ({"a.jsonl": size}, ROWS + 1)
    assert set(checked_first(url).splitlines()) <= set(found.splitlines())
    assert "some rows lack 'extra'" in found
    assert describe(url) == checked_first(url)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "last", "options"),
    [
        ({}, b'{"text": "w1 caf\xe9 cr\xe8me", "id": "1"}', {}),
        ({}, b'{"text": "w1", "id": "1", "split": "test"}', {}),
        ({}, b'{"text": "w1", "id": "1", "more": "w2 w3"}', {"text_column": "more"}),
        ({"text": "body"}, b'{"text": "w1 w2 w3", "id": "1"}', {}),
    ],
)
def test_a_late_row_that_disproves_the_head_gives_the_result_of_a_full_check(
    describe, checked_first, data, first, last, options
):
    rows = [{first.get(key, key): value for key, value in row.items()} for row in large_rows()]
    with write_rows(path := data / "a.jsonl", rows).open("ab") as file:
        file.write(last)
    expected = checked_first(path, **options)
    found = describe(path, **options)
    assert found.partition("\n\n")[2] == expected.partition("\n\n")[2]
    assert set(expected.splitlines()) <= set(found.splitlines())
    assert describe(path, **options) == expected


@pytest.mark.full
def test_on_ray_a_late_byte_that_is_not_utf8_starts_the_pass_again(
    cluster, train, data, monkeypatch
):
    with write_rows(path := data / "a.jsonl", large_rows()).open("ab") as file:
        file.write(b'{"text": "w1 caf\xe9 cr\xe8me", "id": "1"}')
    options = {"train_data": path, "max_steps": 2}
    run = train("causal-lm", address=cluster.address, workers=1, **options)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(data.parent / "other-cache"))
    expected = train("causal-lm", encoding="cp1252", **options)
    assert run.record["fingerprints"] == expected.record["fingerprints"]


@pytest.mark.slow
def test_a_column_that_a_second_file_gains_late_is_not_cached_as_blank(
    describe, checked_first, data
):
    write_rows(data / "a.jsonl", large_rows()[:1100])
    write_rows(data / "b.jsonl", [*({"id": r["id"]} for r in large_rows()), {"text": "w1 w2"}])
    assert "1,101 rows make" in describe(data)
    assert describe(data) == checked_first(data)


@pytest.mark.parametrize("last", [b'{"text": "w1"', b'{"text": "w1", "loss_mask": [1]}'])
def test_a_late_fault_is_the_error_of_a_full_check(describe, checked_first, data, last):
    with write_rows(path := data / "a.jsonl", large_rows()[:1100]).open("ab") as file:
        file.write(last)
    with pytest.raises(InputError) as expected:
        checked_first(path)
    for _ in range(2):
        with pytest.raises(InputError) as found:
            describe(path)
        assert str(found.value) == str(expected.value)


def test_a_moved_corpus_is_hashed_and_not_tokenised_and_an_edited_one_is(describe, data, tokenised):
    size = write_rows(data / "a.jsonl", large_rows()[:1100]).stat().st_size
    describe(data)
    (data / "a.jsonl").rename(data / "b.jsonl")
    describe(f"counted://{data}")
    assert (counting.read_bytes, sum(tokenised)) == ({"b.jsonl": size}, 1100)
    rewrite(data / "b.jsonl", b'"text": "w1', b'"text": "w2')
    describe(f"counted://{data}")
    assert (counting.read_bytes, sum(tokenised)) == ({"b.jsonl": size}, 2200)


@pytest.mark.slow
def test_a_resume_opens_no_file_and_notices_any_change(train, data):
    rows = make_rows("classification", 37)
    for name in ("train-1.jsonl", "train-2.jsonl", "test.jsonl"):
        write_rows(data / name, rows)
    options = {"train_data": data, "eval_split": "test", "max_steps": 4, "save_steps": 2}
    run = train("classification", class_weights="balanced", **options)
    options |= {"output_dir": run.folder, "class_weights": "balanced"}

    def exported():
        return {path.name: path.read_bytes() for path in run.model.iterdir()}

    def resume():
        rewind(run, 2)
        counting.watch(data)
        train("classification", **options)
        assert exported() == expected

    expected = exported()
    resume()
    assert not counting.opens
    (data / "train-2.jsonl").touch()
    resume()
    assert counting.opens["train-2.jsonl"] == 1
    for change in (
        lambda: shutil.copy(data / "train-1.jsonl", data / "train-3.jsonl"),
        lambda: (data / "train-3.jsonl").unlink() or (data / "train-2.jsonl").unlink(),
        lambda: rewrite(write_rows(data / "train-2.jsonl", rows), b"top", b"low"),
    ):
        change()
        with pytest.raises(InputError, match=r"train.data|training data"):
            resume()


def rows_for(task):
    if task == "multi-label":
        rows = make_rows("classification", 90)
        return [
            {"text": r["text"], "labels": [r["label"], "any"][: 1 + n % 2]}
            for n, r in enumerate(rows)
        ]
    if task == "dpo":
        rows = make_rows("sft", 37)
        return [
            {"prompt": r["prompt"], "chosen": r["completion"], "rejected": "w9 w9 w9"} for r in rows
        ]
    return make_rows(task, 37)


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "like", "changes"),
    [
        ("regression", None, {}),
        ("token-classification", None, {}),
        ("causal-lm", None, {"from_scratch": True}),
        ("sft", None, {"add_tokens": ["<new>"], "lora_rank": 2}),
        ("seq2seq", None, {}),
        ("masked-lm", None, {}),
        ("embedding", None, {}),
        ("multi-label", "classification", {"threshold_fraction": 0.2}),
        ("dpo", "sft", {}),
    ],
)
def test_a_remembered_task_trains_and_exports_the_same_bytes(train, data, task, like, changes):
    path, exports = write_rows(data / "a.jsonl", rows_for(task)), []
    options = {"task": task, "train_data": path, "eval_fraction": 0.2, "max_steps": 2}
    for _ in range(2):
        counting.watch(data)
        run = train(like or task, **options, **changes)
        files = (file for file in run.model.rglob("*") if file.is_file())
        exports.append({file.relative_to(run.model): file.read_bytes() for file in files})
    assert not counting.opens
    assert exports[0] == exports[1]


@pytest.mark.parametrize("evaluation", ["eval_data", "eval_fraction"])
def test_rows_are_remembered_beside_a_corpus(describe, checked_first, data, tmp_path, evaluation):
    path = write_rows(data / "a.jsonl", make_rows("causal-lm", 90))
    (np.arange(3000, dtype="<u2") % 50).tofile(tokens := tmp_path / "tokens.bin")
    options = {"mix": {str(path): 1, str(tokens): 2}, "max_length": 8}
    options[evaluation] = {"eval_data": tokens, "eval_fraction": 0.2}[evaluation]
    first = describe(None, **options)
    assert describe(None, **options) == first
    assert not counting.opens
    (np.arange(4000, dtype="<u2") % 50).tofile(tokens)
    assert first != describe(None, **options) == checked_first(None, **options)


def test_two_readers_of_one_corpus_tokenise_it_once(tiny, data, tokenised):
    path = write_rows(data / "a.jsonl", large_rows()[:1100])
    options = TrainOptions(model=tiny.model("gpt2"), train_data=path)
    readers = [DataReader(options, print, fetch, recalls=True) for _ in range(2)]
    assert all(reader.open().train for reader in readers)
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda r: r.tokenize(InProcessLauncher(Placement())), readers)
    assert one.train[""].summary == other.train[""].summary
    assert sum(tokenised) == 1100


def test_an_etag_is_trusted_and_the_credential_is_not_stored(describe, data):
    requests, tag = [], ['"1"']

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("ETag", tag[0])
            super().end_headers()

        def log_message(self, *_):
            requests.append(self.command)

    write_rows(data / "a.jsonl", [*make_rows("classification", 37), {"text": "w1"}])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=data)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.jsonl?token="
        try:
            for secret, tag[0], fetches in (("a", '"1"', 1), ("b", '"1"', 1), ("b", '"2"', 2)):
                assert "token=***" in describe(f"{url}very-secret-{secret}", "bert")
                assert requests.count("GET") == fetches
        finally:
            server.shutdown()
    stored = [path for path in (data.parent / "cache").rglob("*") if path.is_file()]
    assert not [path for path in stored if b"very-secret" in path.read_bytes()]


def test_what_decides_the_outcome_is_part_of_the_key(describe, checked_first, tiny, data, tmp_path):
    path = write_rows(data / "a.jsonl", make_rows("classification", 37))
    options = {
        "model": shutil.copytree(tiny.model("bert"), tmp_path / "bert"),
        "eval_fraction": 0.3,
    }
    describe(path, **options)
    describe(path, **options, learning_rate=0.5)
    assert not counting.opens
    for changes in ({"seed": 5}, {"max_length": 6}):
        describe(path, **options, **changes)
        assert counting.opens
    with pytest.raises(InputError, match="--dpo-beta is for dpo"):
        describe(path, **options, seed=5, dpo_beta=0.5)
    with pytest.raises(InputError, match="no column 'None'"):
        describe(path, **options, seed=5, text_column="None")
    rewrite(tmp_path / "bert" / "tokenizer.json", b'"w0"', b'"x0"')
    assert describe(path, **options, seed=5) == checked_first(path, **options, seed=5)
    rewrite(path, b"top", b"new")
    assert "'new'" in describe(path, **options, seed=5)


def test_a_copy_of_a_file_is_recorded_under_its_own_name(train, data):
    for name in ("first", "second"):
        path = write_rows(data / f"{name}.jsonl", make_rows("causal-lm", 9))
        run = train("causal-lm", train_data=path, max_steps=1)
        assert [source["name"] for source in run.record["sources"]] == [name]


def test_a_tokenizer_that_now_splits_special_tokens_gives_new_tokens(
    describe, checked_first, tiny, data, tmp_path
):
    path = write_rows(data / "a.jsonl", [{"text": "w1 <end> w2"}] * 20)
    model = shutil.copytree(tiny.model("llama"), tmp_path / "llama")
    first, config = describe(path, model=model), model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"split_special_tokens": True}))
    assert first != describe(path, model=model) == checked_first(path, model=model)


@pytest.mark.parametrize("damaged", ["readings/*", "tokens/*/input_ids.values", "tokens/*/*.json"])
def test_a_damaged_cache_is_not_used(describe, data, damaged):
    first = describe(path := write_rows(data / "a.jsonl", make_rows("causal-lm", 37)))
    (file,) = (data.parent / "cache").glob(damaged)
    content = bytearray(file.read_bytes())
    content[content.find(b'"rows_used": 37') + 14 if file.suffix == ".json" else 40] ^= 1
    file.write_bytes(content)
    assert describe(path) == first
    assert counting.opens


def test_a_memory_that_others_can_write_and_a_store_without_versions_are_not_trusted(
    describe, data
):
    describe(path := write_rows(data / "a.jsonl", make_rows("causal-lm", 37)))
    next((data.parent / "cache").glob("readings/*")).chmod(0o666)
    describe(path)
    assert counting.opens
    shutil.make_archive(data / "rows", "gztar", data, "a.jsonl")
    for _ in range(2):
        describe(f"tar://a.jsonl::{data}/rows.tar.gz")
    assert len([*(data.parent / "cache").glob("readings/*")]) == 1


@pytest.mark.slow
def test_the_images_that_a_table_names_are_read_once_and_watched(describe, data, tmp_path):
    photographs.write_classes(data / "photos")
    images = sorted(path for path in data.rglob("*") if path.is_file())
    names = [*(str(path.relative_to(data)) for path in images), "late.png"]
    rows = [{"image": name, "label": "ab"[number % 2]} for number, name in enumerate(names)]
    url = f"counted://{write_rows(data / 'a.jsonl', rows)}"
    model = photographs.write_model(tmp_path / "vit")
    first = describe(url, model=model)
    assert counting.read_bytes.total() == sum(p.stat().st_size for p in [*images, data / "a.jsonl"])
    assert describe(url, model=model) == first
    assert not counting.opens
    shutil.copy(images[0], data / "late.png")
    assert f"{len(names)} rows make" in describe(url, model=model)
    images[0].write_bytes(images[1].read_bytes())
    describe(url, model=model)
    assert counting.opens
