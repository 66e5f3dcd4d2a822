"""The commands tell the readers whether they need labels."""

import json

import pytest

from tests.data.readers.test_conll import CONLL_U
from tests.support.runs import invoke
from tests.support.tables import write_files

CLASSES = {
    f"{split}/{label}/{n}.txt": f"a {label} film\nof {split} {n}\n"
    for split in ("train", "test")
    for label in ("bad", "good")
    for n in range(2)
}


@pytest.fixture
def dry_run(tiny, tmp_path):
    def run(family, files, *options):
        source = write_files(tmp_path / "data", files)
        model = tiny.model(family)
        result = invoke("train", "--model", model, "--train-data", source, "--dry-run", *options)
        return result.exit_code, " ".join(result.output.split())

    return run


@pytest.mark.parametrize(
    ("family", "files", "options", "task"),
    [
        ("bert", CLASSES, [], "classification, with text from 'text', label from 'label'"),
        ("gpt2", CLASSES, [], "causal-lm"),
        ("gpt2", CLASSES, ["--task", "classification"], "classification"),
        ("gpt2", CLASSES, ["--label-column", "label"], "classification"),
        ("bert", {"a.txt": "a fine film\t1\na dull film\t0\n"}, [], "label from 'column_2'"),
        ("bert", {"a.txt": "__label__a a fine film\n__label__b so dull\n"}, [], "classification"),
        ("bert", {"a.txt": "Ann B-PER\nleft O\n\nGo O\nhome O\n"}, [], "token-classification"),
        ("bert", {"a.txt": "w1 w2 w3 w4\nw5 w6\n"}, [], "masked-lm"),
        ("bert", {"a.conllu": CONLL_U}, [], "label from 'upos'"),
        ("bert", {"a.conllu": CONLL_U}, ["--label-column", "xpos"], "label from 'xpos'"),
    ],
)
def test_the_task_follows_from_the_files_and_the_model(dry_run, family, files, options, task):
    status, output = dry_run(family, files, *options)
    assert status == 0, output
    assert task in output.partition("Task: ")[2].partition(". ")[0]


def test_a_fasttext_line_with_several_labels_is_refused(dry_run):
    content = "__label__a a fine film\n__label__a __label__b so dull\n"
    status, output = dry_run("bert", {"a.txt": content}, "--task", "classification")
    assert status == 2
    assert "line 2: the row has several labels" in output


def test_plain_text_for_a_classifier_is_refused_without_advice_on_columns(dry_run):
    files = {"a.txt": "a fine film\nso dull\n"}
    status, output = dry_run("bert", files, "--task", "classification")
    assert status == 2
    assert "is plain text" in output
    assert "--label-column" not in output


def test_a_classifier_of_folders_predicts_files_in_folders_and_lines_in_a_file(train, tmp_path):
    folder = write_files(tmp_path / "data", CLASSES | {".new.txt": "Oh, good\nNo, bad\n"})
    run = train("classification", train_data=folder, eval_split="test", max_steps=1)
    documents = [text.rstrip() for name, text in CLASSES.items() if name.startswith("test")]
    for source, texts in ((folder, documents), (folder / ".new.txt", ["Oh, good", "No, bad"])):
        result = invoke("predict", run.folder, "--data", source, "--quiet")
        assert [json.loads(line)["text"] for line in result.stdout.splitlines()] == texts


@pytest.mark.parametrize("names", [["train.csv"], ["a.csv", "b.csv"]], ids=["train", "no splits"])
def test_evaluating_on_the_training_folder_is_never_silent(dry_run, tmp_path, names):
    files = {name: f"text,label\na fine {name},x\na dull {name},y\n" for name in names}
    status, output = dry_run("bert", files, "--eval-data", tmp_path / "data")
    assert status == 0
    assert "same input as a training row" in output
    assert dry_run("bert", files, "--eval-split", "test")[0] == 2
