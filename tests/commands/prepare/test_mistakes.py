"""The command line, a training run's config file, and what is refused."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import isotrain
from isotrain import InputError
from isotrain.cli.main import program
from isotrain.commands.prepare.output import Output
from isotrain.config.preparing import load_prepare_options
from isotrain.runs.storage import Folder
from tests.commands.prepare.cases import manifest, reference, stream, texts, write

_WIDE = {"input_ids": [7], "id": "x" * 10_000}
"""Enough of these make a file that is streamed, and not checked as a whole first."""
_TEXT = {"text": "w1", "id": _WIDE["id"]}
_WEIGHED = _TEXT | {"weight": 1}
_CHAT = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]


def cli(*arguments):
    return CliRunner().invoke(program, ["prepare", *map(str, arguments)])


def test_a_training_runs_config_is_taken_as_it_is(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, rows = tiny.model("gpt2"), texts(9)
    paths = [write(tmp_path / "a.jsonl", rows[:4]), write(tmp_path / "b.jsonl", rows[4:])]
    (tmp_path / "run.yaml").write_text(
        f"model: {model}\ntrain-data: {list(map(str, paths))}\nmax_length: 12\nworkers: 2:8\n"
        "output_dir: run\nlearning_rate: 1e-3\neval_fraction: 0.1\ndevice: cuda\n"
    )
    assert load_prepare_options("run.yaml", {"output": "out"}).workers is None  # All cores.
    result = cli("run.yaml", "--output", "my corpus", "--workers", 1)
    expected = reference(model, rows)
    assert result.stdout == (
        f"Prepared {len(expected)} tokens from 8 documents in 1 shard. Next:\n"
        f"  isotrain train --model {model} --train-data 'my corpus' --output-dir RUN\n"
    )
    assert f"1 row skipped for having no text ({paths[1]}, line 2)" in result.stderr
    assert (stream("my corpus"), manifest("my corpus")["block_size"]) == (expected, 12)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--mix", "a=1"], "each source into a folder of its own"),
        (["--eval-data", "a"], "held-out rows into a folder of their own"),
        (["--eval-fraction", "0.1"], "Give the option to `isotrain train`"),
        (["--output-dir", "a"], "with --output"),
        (["--task", "sft"], "Give the files to `isotrain train` directly"),
        ([], "--model or --tokenizer"),
    ],
)
def test_options_for_training_say_what_to_do_instead(flags, advice):
    result = cli("--train-data", "a", "--output", "b", *flags)
    assert result.exit_code == 2
    assert advice in result.stderr


@pytest.mark.parametrize(
    ("line", "advice"), [("mix: [a=1]", "folder of its own"), ("label_column: y", "directly")]
)
def test_a_config_of_a_mixture_or_another_task_is_refused(tmp_path, line, advice):
    (tmp_path / "run.yaml").write_text(f"model: m\n{line}\n")
    with pytest.raises(InputError, match=advice):
        isotrain.prepare(tmp_path / "run.yaml", output=tmp_path / "out")


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ([[{"input_ids": [7, 8], "labels": [-100, 8]}]], r"0.jsonl, line 1: the labels mask"),
        ([[{"input_ids": [7]}], [{"input_ids": [7], "labels": [-100]}]], "1.jsonl, line 1: the l"),
        ([[_WIDE] * 150 + [{"input_ids": [7], "labels": [-100]}]], "later rows have"),
        ([[{"input_ids": [7]}, {"input_ids": [70_000]}]], "line 2: input_ids holds 70000"),
        ([["w1"], [{"body": "w2"}]], r"1.jsonl has the columns 'body', and not 'text'"),
        ([["w1"], [{"text": "w2", "split": "test"}]], "1.jsonl: 'split' says which split"),
        ([[_TEXT] * 150 + [_TEXT | {"split": "test"}]], "0.jsonl: 'split' says which split"),
        ([["w1"], [{"text": "w2", "loss_mask": [0]}]], "'loss_mask' of .*1.jsonl says which tok"),
        ([[_TEXT] * 150 + [_TEXT | {"loss_mask": [0]}]], "'loss_mask' of .*0.jsonl says which"),
        ([[{"content": "w1"}], [{"content": "w1", "text": "w2"}]], "seems to be in 'text'"),
        ([[_WEIGHED] * 150 + [_WEIGHED | {"weight": 0}]], "'weight' of .*0.jsonl looks like a w"),
        ([[_WEIGHED], [_WEIGHED | {"weight": 0}]], "'weight' of .*1.jsonl looks like a weight"),
        ([[{"messages": _CHAT, "system": "w1 w2 w3"}]], "holds chats .* only the column 'system'"),
        ([["", ""]], "Nothing in .* is left to prepare. 2 rows skipped"),
    ],
)
def test_rows_that_would_give_a_wrong_corpus_are_refused(prepare, tmp_path, files, problem):
    for number, rows in enumerate(files):
        write(tmp_path / "data" / f"{number}.jsonl", rows)
    with pytest.raises(InputError, match=problem):
        prepare(tmp_path / "data")
    assert not list(tmp_path.rglob("manifest.json"))


def test_new_columns_that_are_harmless_or_settled_are_passed_over(prepare, tmp_path):
    write(tmp_path / "data" / "0.jsonl", [{"content": "w1"}])
    write(tmp_path / "data" / "1.jsonl", [{"content": "w2", "text": "w3 w4", "url": "a"}])
    expected = stream(prepare(["w1", "w2"]))
    for options in ({"text_column": "content"}, {"ignore_columns": ["text"]}):
        assert stream(prepare(tmp_path / "data", **options)) == expected


def test_equal_weights_an_empty_part_and_a_chats_own_text_are_taken(prepare, tmp_path):
    rows = pa.Table.from_pylist([{"text": "w1", "weight": 1, "messages": _CHAT}] * 2)
    (tmp_path / "data").mkdir()
    for name, part in (("0", rows), ("1", rows[:0])):
        pq.write_table(part, tmp_path / "data" / f"{name}.parquet")
    assert stream(prepare(tmp_path / "data")) == stream(prepare(["w1", "w1"]))


def test_a_table_without_an_extension_is_not_called_plain_text(prepare, tmp_path, capsys):
    pq.write_table(pa.table({"text": ["w1"]}), tmp_path / "part-0")
    prepare(tmp_path / "part-0")
    said = "".join(capsys.readouterr())
    assert "text from 'text'" in said
    assert "plain text" not in said


def test_a_corpuss_own_files_are_never_read_as_rows(prepare, tiny, tmp_path):
    folder = prepare(["w1 w2"], output=tmp_path / "all" / "web")
    for source in (folder.parent, folder / "manifest.json"):
        with pytest.raises(InputError, match="is the manifest of a prepared corpus"):
            isotrain.dry_run(model=tiny.model("llama"), train_data=source)
    (folder / "manifest.json").unlink()
    Output(Folder.at(str(folder)), "token").begin()
    for source in (folder.parent, folder / "*.bin"):
        with pytest.raises(InputError, match="an unfinished corpus"):
            isotrain.dry_run(model=tiny.model("llama"), train_data=source)


def test_a_model_of_another_kind_or_too_long_a_block_is_refused(prepare, tiny):
    with pytest.raises(InputError, match="is a bert model"):
        prepare(["w1"], model=tiny.model("bert"))
    with pytest.raises(InputError, match="--max-length is 65"):
        prepare(["w1"], max_length=65)


def test_the_output_must_be_a_folder_of_its_own(prepare, tmp_path):
    path = write(tmp_path / "data" / "rows.jsonl", ["w1"])
    (tmp_path / "manifest.json").write_text("{}")
    for source, output, problem in [
        (path, path, "is a file"),
        (path, path.parent, "holds rows.jsonl"),
        (path, tmp_path, "holds manifest.json"),
        (path.parent, path.parent / "corpus", "inside --train-data"),
        (tmp_path / "*" / "*", tmp_path / "new", "inside --train-data"),
        (prepare(path), tmp_path / "again", "token files already"),
        (path, "memory://corpus", "A worker doesn't see the driver's files"),
    ]:
        with pytest.raises(InputError, match=problem):
            prepare(source, output=output, workers=2)
    assert [each.name for each in path.parent.iterdir()] == ["rows.jsonl"]
