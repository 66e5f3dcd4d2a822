"""Held-out rows, generated answers and the file of errors are the same under every launcher."""

import json
import os
import subprocess

import pytest

from tests.commands.evaluate.cases import errors_of, read_rows
from tests.support.network import loopback_torchrun
from tests.support.runs import flags
from tests.support.tiny import make_rows, write_rows

pytestmark = pytest.mark.full

OPTIONS = {"generate": True, "max_new_tokens": 3, "temperature": 1.0, "threads_per_worker": 1}


@pytest.fixture
def run(train, tmp_path):
    rows = make_rows("sft", 40, seed=2)
    rows[4]["completion"] = ""  # So that the examples must be traced back to their rows.
    return train("sft", max_steps=1, eval_data=write_rows(tmp_path / "held.jsonl", rows))


def test_under_torchrun(run, tmp_path):
    command, variables = loopback_torchrun(2, tmp_path)
    command += ["-m", "isotrain", "evaluate", run.folder, "--json", *flags(OPTIONS)]
    command += ["--errors", tmp_path / "found.jsonl"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    metrics, errors = errors_of(run, tmp_path, **OPTIONS)
    assert json.loads(done.stdout) == pytest.approx(metrics)
    assert read_rows(tmp_path / "found.jsonl") == errors


@pytest.mark.timeout(900)
def test_on_a_ray_cluster(cluster, run, tmp_path):
    metrics, errors = errors_of(run, tmp_path, address=cluster.address, workers=2, **OPTIONS)
    assert (pytest.approx(metrics), errors) == errors_of(run, tmp_path, **OPTIONS)
