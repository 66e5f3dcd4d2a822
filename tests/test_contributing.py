"""CONTRIBUTING.md's new option and new task work, applied as written to a copy of the source."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import Run, assert_same_run, largest_difference

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]

SCRIPT = """
import json, sys
import isotrain
from isotrain.cli.main import program

options = json.loads(sys.argv[1])
isotrain.train(**options, output_dir="alone", sgd_momentum=0.9)
isotrain.train(**options, output_dir="two", sgd_momentum=0.9, workers=2)
isotrain.train(**options, output_dir="plain")
print(isotrain.evaluate("alone", options["train_data"]))
for mistake in (
    lambda: isotrain.train(**options, output_dir="alone", sgd_momentum=0.5),
    lambda: isotrain.predict("alone", ["w1"]),
):
    try:
        mistake()
    except isotrain.InputError as error:
        print(error)
isotrain.train("recipe.yaml", threads_per_worker=1, device="cpu")
program(["train", "--help"])
"""


def apply_examples(root):
    """Returns the files that were changed."""
    page, changed = (ROOT / "CONTRIBUTING.md").read_text(), []
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (root / name).write_text(code)
        changed.append(name)
    for name, hunk in re.findall(r"^--- (\S+)\n((?:[ +-] .*\n)+)", page, re.MULTILINE):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != skip) for skip in "+-")
        source = (root / name).read_text()
        assert source.count(old) == 1, f"{name} no longer has the lines that the page shows"
        (root / name).write_text(source.replace(old, new))
        changed.append(name)
    return changed


def test_an_option_takes_two_lines_and_a_task_one_file_and_one_line(tiny, tmp_path):
    here = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy")
    shutil.copytree(ROOT / "src", here / "src")
    assert len(apply_examples(here)) == 4
    options = tiny.recipe("classification", 0.3) | {"task": "fill-mask", "max_steps": 6}
    options |= {"train_data": tiny.data("causal-lm"), "eval_fraction": 0.3}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(options, default=str)],
        cwd=here,
        env=os.environ | {"PYTHONPATH": str(here / "src")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    alone, two, plain = (Run(here / name) for name in ("alone", "two", "plain"))
    assert_same_run(two, alone)
    assert largest_difference(plain.weights, alone.weights) > 1e-3
    assert alone.record["recipe"]["sgd_momentum"] == 0.9
    assert "{'rows': 37, 'loss': " in done.stdout
    assert "--sgd-momentum was 0.9, now 0.5" in done.stdout
    assert "The task fill-mask can't predict" in done.stdout
    assert re.search(r"(?s)\|fill-mask.*--sgd-momentum X +Momentum for sgd", done.stdout)
    assert largest_difference(Run(here / "run").weights, Run(here / "finished").weights) < 1e-5
