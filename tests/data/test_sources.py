import os
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isotrain.config.reading import Reading
from isotrain.data.readers import hub
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support.tables import open_content, rows_of


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def texts(table):
    return [row["text"] for row in rows_of(table)]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def test_folders_patterns_and_paths_give_rows_in_natural_order_and_full_batches(tmp_path):
    parts = {f"part-{n}.csv": f"text,label\n{n}a,x\n{n}b,x\n" for n in (1, 2, 10)}
    parts["part-2.csv"] = "Label,Text\nx,2a\nx,2b\n"
    clutter = {"README.md": "About", ".part-3.csv": "x", "_SUCCESS": "", "part-4.csv": ""}
    folder = write(tmp_path / "data [1]", parts | clutter)
    for source in (folder, [folder / name for name in parts]):
        table = open_table(source)
        assert texts(table) == ["1a", "1b", "2a", "2b", "10a", "10b"]
        assert [len(batch) for batch in table.batches(4)] == [4, 2]
    assert texts(open_table(f"{folder}/*.csv")) == texts(table)


def test_a_column_that_one_file_lacks_is_blank_but_a_renamed_one_is_refused(tmp_path):
    write(tmp_path, {"a.csv": "text\na\n", "b.csv": "text,label\nb,x\n"})
    table = open_table(tmp_path)
    assert rows_of(table) == [{"text": "a", "label": None}, {"text": "b", "label": "x"}]
    assert "lacks 'label'" in table.notes[0]
    write(tmp_path, {"c.csv": "text,category\nc,x\n"})
    with pytest.raises(InputError, match=r"c\.csv has the columns"):
        open_table(tmp_path)


def test_a_folder_of_splits_never_mixes_them(tmp_path):
    write(tmp_path, {f"{name}.csv": f"text\n{name}\n" for name in ("train", "dev")})
    assert texts(open_table(tmp_path)) == ["train"]
    assert texts(open_table(tmp_path, split="validation")) == ["dev"]
    with pytest.raises(InputError, match="no split 'test'"):
        open_table(tmp_path, split="test")


def test_a_url_is_read_like_a_path():
    memory = fsspec.filesystem("memory")
    memory.pipe({"/reading/1.csv": b"text\na\n", "/reading/2.jsonl": b'{"text": "b"}'})
    assert texts(open_table("memory://reading")) == ["a", "b"]
    assert texts(open_table("memory://reading/*.csv")) == ["a"]
    with pytest.raises(InputError, match="no such file"):
        open_table("memory://reading/3.csv")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trian.csv", "no such file.*'train.csv'"),
        ("train", "no such file.*'train.csv'"),
        ("train.cvs", "no such file.*'train.csv'"),
        ("data/othr", "no such file.*'other'"),
        ("dta/other.csv", "no such file.*'data'"),
        (Path("owner/name"), "no such file"),
        ("*.jsonl", "no file matches"),
        ("data/other", "--data-format"),
        ("pipe", "read more than once"),
    ],
)
def test_a_mistaken_name_is_refused_without_asking_the_hub(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(write(tmp_path, {"train.csv": "text\na\n", "data/other": "\1\2"}))
    monkeypatch.delattr(hub, "open_dataset")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=message):
        open_table(name)


def test_the_fingerprint_follows_content_and_decisions_but_not_the_path(tmp_path):
    def fingerprint(name, content, **options):
        return open_content(tmp_path / name, content, **options).fingerprint()

    first = fingerprint("a.csv", "text,label\na,b\n")
    assert fingerprint("b.csv", "text,label\na,b\n", delimiter=",", encoding="UTF8") == first
    assert fingerprint("a.csv", "text,label\na,c\n") != first
    assert fingerprint("a.csv", "text,label\na,b\n", header_row=0) != first
    assert open_table(["a"]).fingerprint() == open_table([{"text": "a"}]).fingerprint()
    assert open_table([{"a": 1}]).fingerprint() != open_table([{"a": "1"}]).fingerprint()


def test_parquet_keeps_its_values_and_a_cut_file_is_refused(tmp_path):
    rows = [{"text": "NA", "ids": [n, None], "score": n / 2} for n in range(7)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=2)
    assert rows_of(open_table(path)) == rows
    assert [len(batch) for batch in open_table(path).batches(3)] == [3, 3, 1]
    with pytest.raises(InputError, match="not a whole Parquet file"):
        open_content(path, path.read_bytes()[:-20])


def test_a_frame_gives_plain_values():
    import numpy as np
    import pandas as pd

    frame = pd.DataFrame({"text": ["a", None], 0: [1, 2], "v": [np.arange(2), None]}, index=[9, 3])
    assert repr(rows_of(open_table(frame))) == repr(
        [{"text": "a", "0": 1, "v": [0, 1]}, {"text": None, "0": 2, "v": None}]
    )


@pytest.mark.parametrize("source", [{"text": ["a"]}, 7, ["a", {"text": "b"}], [["a"]], ""])
def test_other_objects_are_refused(source):
    with pytest.raises(InputError):
        open_table(source)


def test_a_dataset_gives_class_names_in_memory_saved_and_as_parquet(tmp_path, datasets):
    classes = datasets.ClassLabel(names=["neg", "pos"])
    dataset = datasets.Dataset.from_dict(
        {"label": [-1, 0, 1], "tags": [[], [0], [1, 0]]},
        datasets.Features({"label": classes, "tags": datasets.List(classes)}),
    ).select([2, 0])
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    rows = [{"label": "pos", "tags": ["pos", "neg"]}, {"label": None, "tags": []}]
    for source in (dataset, tmp_path / "saved", tmp_path / "a.parquet"):
        assert rows_of(open_table(source, split=HELD_OUT)) == rows
    assert rows_of(open_table(tmp_path / "saved")) == rows[:1]


def test_a_dataset_gives_uneven_objects_as_objects(datasets):
    messages = [{"role": "user", "content": "a"}, {"role": "tool", "content": [1]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    dataset = datasets.Dataset.from_dict({"messages": [messages]}, features)
    assert rows_of(open_table(dataset)) == [{"messages": messages}]


def test_a_dataset_folder_is_read_by_config_and_split(tmp_path, datasets):
    card = """---
configs:
- config_name: small
  data_files: [{split: train, path: a.csv}, {split: extra, path: b.csv}]
- config_name: large
  data_files: [{split: train, path: c.csv}]
---
"""
    files = {"a.csv": "text\nNA\n", "b.csv": "text\n01\n", "c.csv": "text\nc\n"}
    folder = write(tmp_path / "set", {"README.md": card, **files})
    small = Reading(dataset_config="small")
    assert texts(open_table(folder, small)) == ["NA"]
    assert texts(open_table(folder, small, split="extra")) == ["01"]
    with pytest.raises(InputError, match="--dataset-config"):
        open_table(folder)
    with pytest.raises(InputError, match="no split 'test'"):
        open_table(folder, small, split="test")

    shutil.rmtree(folder)
    card = "---\nconfigs:\n- {config_name: default, data_files: a.jsonl}\n---\n"
    write(folder, {"README.md": card, "a.jsonl": '{"text": "a"}\n', "b.jsonl": "{}"})
    table = open_table(folder)
    assert texts(table) == ["a"]
    assert "skipped 'b.jsonl'" in table.notes[0]


def test_reading_a_file_imports_no_heavy_library(tmp_path):
    write(tmp_path, {"a.csv": "text\na\n"})
    code = (
        "import sys; from isotrain.data import sources, writers;"
        "list(sources.open_table(sys.argv[1]).batches(1));"
        "print({'torch', 'transformers', 'datasets', 'pandas', 'ray', 'openpyxl'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).strip() == b"set()"


def test_a_split_of_a_source_without_that_split_is_refused(tmp_path, datasets):
    write(tmp_path, {"one/train-0.txt": "a", "one/train-1.txt": "b", "none/a.txt": "c"})
    rows = [{"text": "a"}]
    sources = [tmp_path / name for name in ("one", "none", "none/a.txt", "one/*.txt")]
    for source in [*sources, rows, datasets.Dataset.from_list(rows)]:
        with pytest.raises(InputError, match=r"no split.* 'test'"):
            open_table(source, split="test")
        assert texts(open_table(source, split=HELD_OUT)) == texts(open_table(source))
    assert texts(open_table(tmp_path / "one", split="train")) == ["a", "b"]


@pytest.mark.parametrize("names", [["train", "test"], ["train", "test", "dev"]])
def test_evaluation_prefers_a_split_that_is_held_out(tmp_path, datasets, names):
    folder = write(tmp_path, {f"{name}.txt": name for name in names})
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in names}
    for source in (folder, datasets.DatasetDict(splits)):
        table = open_table(source, split=HELD_OUT)
        assert texts(table) == names[-1:]
        assert "read the" in table.notes[0]
