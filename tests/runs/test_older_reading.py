"""The stored run of format 1 ignored extra columns, so it is also a run on these rows."""

import json
import re
import shutil
from pathlib import Path

import pytest

import isotrain
from isotrain import InputError
from isotrain.runs import lock
from isotrain.runs.record import READING_VERSION
from tests.support.runs import Run
from tests.support.tiny import write_rows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
LAYOUT = {"threads_per_worker": 1, "device": "cpu"}


@pytest.fixture(autouse=True)
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def add_column(name, first, others):
    rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    write_rows(
        Path("rows.jsonl"), [row | {name: others if n else first} for n, row in enumerate(rows)]
    )


def contents():
    return {p: p.read_bytes() for p in Path("run").rglob("*.*") if p.name != lock.LOCK}


def refusal(**options):
    before = contents()
    with pytest.raises(InputError) as raised:
        isotrain.train("recipe.yaml", **LAYOUT, **options)
    assert contents() == before
    return str(raised.value)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (("split", "test", "train"), "The training examples differ."),
        (("sample_weight", 2, 1), "looks like a weight for each row"),
    ],
)
def test_data_that_is_read_differently_or_refused_leaves_a_run_that_exports(column, cause):
    add_column(*column)
    message = refusal()
    assert cause in message
    assert re.search("earlier version of isotrain.*reads its data differently", message)
    assert re.search(r"--model \S*run/checkpoints/step-3 and a new --output-dir", message)
    isotrain.export(re.search(r"`isotrain export (\S+) --output", message)[1], "exported")
    assert Path("exported/model.safetensors").exists()

    isotrain.train("recipe.yaml", ignore_columns=column[0], **LAYOUT)
    assert [use["first_step"] for use in Run("run").record["layouts"]] == [1, 4]
    assert Run("run").record["reading_version"] == READING_VERSION
    assert "earlier version" not in refusal()


def test_a_finished_run_is_left_as_it_is():
    shutil.copytree("finished/model", "run/model")
    Path("run/run.json").write_text(json.dumps(Run("run").record | {"status": "finished"}))
    assert not isotrain.train("recipe.yaml", **LAYOUT).trained
    add_column("split", "test", "train")
    assert re.search(r"is finished and was left as it is. Its model is \S*run/model", refusal())


def test_a_changed_option_is_not_blamed_on_the_version():
    message = refusal(max_length=20)
    assert "--max-length was 64, now 20" in message
    assert "earlier version" not in message
