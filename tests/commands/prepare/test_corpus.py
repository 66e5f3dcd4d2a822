"""The shards hold the task's own tokens, whatever the source and the layout."""

import json
import zlib

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain.commands.prepare import pieces, worker
from isotrain.data.listing import SourceFile
from isotrain.data.readers.base import DataFile
from isotrain.data.stamps import Stamp
from tests.commands.prepare.cases import contents, manifest, reference, stream, texts, write
from tests.support.tiny import byte_tokenizer, text_tokenizer


def test_files_give_the_tokenizers_tokens_and_the_same_bytes_on_two_workers(
    prepare, tiny, tmp_path
):
    rows, data = texts(400), tmp_path / "data"
    write(data / "part-1.jsonl.zst", rows[:300])
    write(data / "part-2.jsonl", [{"Text": text, "id": 1} for text in rows[300:330]])
    (data / "part-3.jsonl").touch()
    pd.DataFrame({"text": rows[330:]}).to_parquet(data / "part-10.parquet")
    one = prepare(data, max_length=16)
    expected, listed = reference(tiny.model("llama"), rows), manifest(one)
    assert stream(one) == expected
    assert (listed["dtype"], listed["block_size"]) == ("<u2", 16)
    assert (listed["documents"], listed["highest_token"]) == (376, max(expected))
    assert listed["tally"] == {
        "counts": {"skipped for having no text": 24},
        "first_places": {"skipped for having no text": f"{data}/part-1.jsonl.zst, line 6"},
    }
    result = prepare.result
    assert (result.tokens, result.documents, result.prepared) == (len(expected), 376, True)
    assert result.shards == len(listed["shards"]) > 15
    assert contents(prepare(data, max_length=16, workers=2)) == contents(one)


def test_two_workers_share_one_compressed_file(prepare, tiny, tmp_path):
    path = write(tmp_path / "rows.jsonl.gz", rows := texts(300))
    two = prepare(path, workers=2)
    assert stream(two) == reference(tiny.model("llama"), rows)
    assert contents(two) == contents(prepare(path))


@given(st.lists(st.none() | st.integers(0, 10**11), min_size=1, max_size=30), st.integers(1, 99))
def test_lanes_cover_every_piece_of_every_file_once(sizes, workers):
    files = [SourceFile(n, Stamp(size, None), None) for n, size in enumerate(sizes)]
    size = pieces.piece_size(files)
    groups = pieces.group_files(files, size)
    assert [file for group in groups for file in group] == files
    lanes = pieces.plan_lanes(groups, size, workers)
    for group in range(len(groups)):
        own = [range(70)[lane.first :: lane.stride] for lane in lanes if lane.group == group]
        assert sorted(number for numbers in own for number in numbers) == list(range(70))


@pytest.mark.parametrize(("count", "strides"), [(1, [2, 2]), (3, [1, 1, 2, 2])])
def test_a_large_file_is_shared_only_if_a_worker_would_wait(count, strides):
    groups = [[SourceFile(None, Stamp(10**9, None), None)]] * count
    assert [lane.stride for lane in pieces.plan_lanes(groups, 1 << 22, 2)] == strides


def test_a_long_row_fills_several_shards_with_a_checksum_for_each_page(prepare, tiny, monkeypatch):
    monkeypatch.setattr(worker, "SHARD_TOKENS", 250)
    monkeypatch.setattr(worker, "PAGE_TOKENS", 100)
    rows = [" ".join(texts(30))]
    corpus = prepare(rows)
    assert stream(corpus) == reference(tiny.model("llama"), rows)
    shards = manifest(corpus)["shards"]
    assert {shard["tokens"] for shard in shards[:-1]} == {250}
    for shard in shards:
        stored = (corpus / shard["name"]).read_bytes()
        pages = [stored[start : start + 200] for start in range(0, len(stored), 200)]
        assert shard["checksums"] == list(map(zlib.crc32, pages))


def test_a_tokenizer_alone_will_do_and_a_large_one_gets_four_bytes(prepare, tmp_path):
    tokenizer = text_tokenizer()
    tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer.model)(
        tokenizer.get_vocab() | {f"x{n}": n for n in range(len(tokenizer), 1 << 16)}, "<unk>"
    )
    tokenizer.save_pretrained(tmp_path / "words")
    options = {"model": None, "tokenizer": tmp_path / "words"}
    fits = prepare(["x65535"], **options)
    assert (manifest(fits)["dtype"], stream(fits)) == ("<u2", [65535, 0])
    larger = prepare(["x65535<new>"], add_tokens="<new>", **options)
    assert (manifest(larger)["dtype"], stream(larger)) == ("<u4", [65535, 65536, 0])


@pytest.mark.parametrize(
    ("kind", "workers"), [(pd.DataFrame, 2), (datasets.Dataset.from_dict, 1)], ids=["frame", "set"]
)
def test_rows_from_python_are_sent_to_the_workers(prepare, tiny, kind, workers):
    rows = texts(200)
    corpus = prepare(kind({"text": rows}), workers=workers)
    assert stream(corpus) == reference(tiny.model("llama"), rows)
    prepare(kind({"text": rows}), output=corpus)
    assert not prepare.result.prepared


@pytest.mark.parametrize("column", ["split", "kind"])
def test_a_split_column_is_applied_over_all_files(prepare, tiny, tmp_path, column):
    data, model = tmp_path / "data", tiny.model("llama")
    write(data / "a.jsonl", [{"text": text, column: "train"} for text in texts(9)])
    write(data / "b.jsonl", [{"text": text, column: "test"} for text in texts(9, seed=1)])
    assert stream(prepare(data)) == reference(model, texts(9))
    assert stream(prepare(data, train_split="test")) == reference(model, texts(9, seed=1))
    everything = prepare(data, ignore_columns=column)
    assert stream(everything) == reference(model, texts(9) + texts(9, seed=1))


def test_a_late_sign_of_another_encoding_leaves_no_trace(prepare, tmp_path, capsys):
    byte_tokenizer().save_pretrained(model := tmp_path / "bytes")
    rows = [f"{number} " + "plain words " * 200 for number in range(600)]
    rows += ["Le café était déjà fermé, et l'élève a mangé une crème brûlée à côté."] * 3
    (path := tmp_path / "late.txt").write_text("\n".join(rows), "cp1252")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "FEWEST_CHARACTERS", 200_000)
        corpus = prepare(path, model=None, tokenizer=model)
    assert "cp1252" in capsys.readouterr().err.partition("Preparing")[2]  # Not from the first look.
    assert stream(corpus) == reference(model, rows)


def test_tokenised_rows_are_written_as_they_are(prepare, tmp_path):
    rows = [
        {"input_ids": [7, 8, 0], "attention_mask": [1, 1, 1], "labels": [7, 8, 0]},
        {"input_ids": [9, 10, 2], "attention_mask": [1, 1, 0], "labels": [9, 10, -100]},
    ]
    corpus = prepare(path := write(tmp_path / "ids.jsonl", rows), max_length=2)
    assert stream(corpus) == [7, 8, 0, 9, 10]
    [(what, place)] = manifest(corpus)["tally"]["first_places"].items()
    assert "no end token" in what
    assert place == f"{path}, line 2"


def test_the_driver_opens_only_the_first_of_many_files(prepare, tiny, tmp_path, monkeypatch):
    rows, opened, real = texts(41), set(), DataFile.open
    for number, text in enumerate(rows):
        write(tmp_path / "data" / f"{number}.jsonl", [text])
    monkeypatch.setattr(pieces, "FEWEST_CHARACTERS", 200_000)
    monkeypatch.setattr(DataFile, "open", lambda f, *a, **k: opened.add(f.name) or real(f, *a, **k))
    corpus = prepare(tmp_path / "data", workers=2)
    assert opened == {f"{tmp_path}/data/0.jsonl"}
    assert stream(corpus) == reference(tiny.model("llama"), rows)
    assert prepare.result.shards == 4


def test_training_on_the_corpus_gives_the_model_of_the_files(prepare, train, tiny, tmp_path):
    path = write(tmp_path / "rows.jsonl", texts(80))
    corpus = prepare(path, model=tiny.model("gpt2"))
    assert len(json.loads((corpus / "manifest.json").read_text())["shards"]) > 2
    runs = [train("causal-lm", train_data=data, max_steps=3) for data in (path, corpus)]
    assert runs[0].model_bytes == runs[1].model_bytes
