import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.network import NetworkGuard, loopback_torchrun

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "random_augmentation.py"


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys, pooled_workers):
    def run(workers):
        words = ["--smoke-test", f"--workers={workers}", f"--output-dir={tmp_path / str(workers)}"]
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *words])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return json.loads(capsys.readouterr().out)

    return run


def run_apart(command, folder, variables):
    environment = NetworkGuard(folder).environment(os.environ | variables)
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check(two_workers, alone):
    assert len(two_workers["draws_by_rank"]) == 2
    # Three draws for each of 70 rows in 2 epochs.
    assert sum(two_workers["draws_by_rank"]) == two_workers["distinct_draws"] == 420
    assert two_workers["digest"] == alone["digest"]
    assert two_workers["eval_loss"] == pytest.approx(alone["eval_loss"], abs=1e-4)


def test_local_workers_share_no_draw_and_match_one_worker(run_here):
    check(run_here(2), run_here(1))


@pytest.mark.full
def test_under_torchrun(run_here, tmp_path):
    command, variables = loopback_torchrun(2, tmp_path)
    check(run_apart([*command, EXAMPLE, "--smoke-test"], tmp_path, variables), run_here(1))


@pytest.mark.full
def test_on_ray(run_here, tmp_path):
    command = [sys.executable, EXAMPLE, "--smoke-test", "--workers=2", "--launcher=ray"]
    check(run_apart(command, tmp_path, {}), run_here(1))
