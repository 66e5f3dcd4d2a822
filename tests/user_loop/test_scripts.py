"""`isotrain.launch` from a notebook, under torchrun and on Ray, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.network import NetworkGuard, loopback_torchrun
from tests.user_loop import programs

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PREAMBLE = """\
import json, os, pathlib
import isotrain
from tests.user_loop import programs

class Epochs:  # Like the function below, it exists only in __main__.
    def __init__(self, count):
        self.count = count

def work(epochs):
    return programs.count_epochs(epochs.count)

def keep(name, result):
    pathlib.Path(f"{name}.json").write_text(json.dumps(vars(result)))
"""


@pytest.fixture
def run(tmp_path):
    """Runs code as a notebook does, with no file behind __main__, or else as a script."""
    guard = NetworkGuard(tmp_path)

    def run(code, command=None, **variables):
        (tmp_path / "script.py").write_text(PREAMBLE + code)
        words = [*command, "script.py"] if command else [sys.executable, "-c", PREAMBLE + code]
        base = os.environ | {"PYTHONPATH": str(HERE.parents[1])} | variables
        done = subprocess.run(
            words, env=guard.environment(base), cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert guard.attempts_besides_torchruns() == []
        return done, {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}

    return run


def test_a_notebook_launches_on_ray_with_a_ray_dataset(run):
    done, results = run("""
with isotrain.connect_ray(workers=2):
    import ray.data
    rows = ray.data.from_items(programs.ROWS, override_num_blocks=3).map(lambda row: row)
    options = {"datasets": {"train": rows}, "output_dir": "out"}
    keep("ray", isotrain.launch(work, Epochs(2), workers=2, launcher="ray", **options))
    keep("alone", isotrain.launch(work, Epochs(3), **options))
assert not ray.is_initialized()
""")
    programs.check_result(results["ray"], workers=2, first=0, epochs=2)
    programs.check_result(results["alone"], workers=1, first=2, epochs=3)
    assert done.stdout == "done on rank 0\n" * 2
    assert len(done.stderr.splitlines()) < 15, done.stderr


@pytest.mark.full
def test_a_script_resumes_on_ray_what_local_workers_began(run):
    code = """
options = {"datasets": {"train": programs.ROWS}, "output_dir": "out", "workers": 2}
keep("local", isotrain.launch(work, Epochs(1), **options))
keep("ray", isotrain.launch(work, Epochs(2), launcher="ray", **options))
"""
    _, results = run(code, [sys.executable])
    programs.check_result(results["local"], workers=2, first=0, epochs=1)
    programs.check_result(results["ray"], workers=2, first=1, epochs=2)


@pytest.mark.full
def test_a_notebook_launches_local_workers(run):
    _, results = run("""
keep("local", isotrain.launch(work, Epochs(1), datasets={"train": programs.ROWS}, workers=2))
""")
    programs.check_result(results["local"], workers=2, first=0, epochs=1)


def test_under_torchrun_every_process_gets_the_result(run, tmp_path):
    command, variables = loopback_torchrun(2, tmp_path)
    code = """
rank = os.environ["RANK"]
assert isotrain.current_worker().rank == int(rank)
# Only the first worker's rows count, so that an unseeded shuffle can't differ.
options = {"datasets": {"train": programs.ROWS[::-1 if rank == "1" else 1]}, "output_dir": "out"}
keep(f"first-{rank}", isotrain.launch(work, Epochs(1), **options))
keep(f"resumed-{rank}", isotrain.launch(work, Epochs(2), **options))
"""
    _, results = run(code, command, **variables)
    for rank in range(2):
        programs.check_result(results[f"first-{rank}"], workers=2, first=0, epochs=1)
        programs.check_result(results[f"resumed-{rank}"], workers=2, first=1, epochs=2)


@pytest.mark.full
def test_the_same_function_runs_in_a_users_own_torch_trainer(run):
    _, results = run("from tests.user_loop.own_trainer import main; main()")
    seen = results["trainer"]
    assert (seen["metrics"]["epoch"], seen["metrics"]["total"]) == (1, 117.0)
    programs.check_shares(seen["metrics"]["shares"], workers=2)
    assert seen["files"] == {"rank-0": "1", "rank-1": "1"}
    assert results["value"] == {"first": 1, "order": [*range(13)]}
    assert "datasets_to_split=[]" in results["refusal"]
