"""The Ray that isotrain starts by itself, seen from outside the driver."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import isotrain
from tests.support.network import NetworkGuard, beyond_loopback, listening_sockets, process_tree
from tests.support.ray_cluster import REPOSITORY
from tests.workers import jobs

pytestmark = pytest.mark.full

DRIVER = """
import json, os, sys
from pathlib import Path
from isotrain.config.layout import Placement
from isotrain.workers.launchers import open_launcher
from isotrain.workers.base import Supervision
from tests.workers import jobs

def job(worker):
    total = jobs.total_of(1)
    worker.report({"loss": 1.0}, "checkpoint")
    if worker.rank == 0:
        worker.emit("running")
    while not jobs.total_of(worker.stop_requested()):
        pass
    return [total, str(Path.home()), str(Path.cwd()), sys.executable, os.nice(0)]

def on_event(event):
    print(event, flush=True)
    input()
    supervision.stop.set()

supervision = Supervision(Path("logs"), on_event)
import ray  # Ray's settings must hold even if the user has imported it already.
before = dict(os.environ)
with open_launcher(Placement(launcher="ray", workers=3, device="cpu")) as launcher:
    result = launcher.run(job, supervision)
print(json.dumps([result, sorted(before.items() ^ os.environ.items())]))
"""


@pytest.fixture
def surroundings(tmp_path):
    """A driver's folders, with a TMPDIR short enough for Ray's sockets."""
    (tmp_path / "home").mkdir()
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as temporary:
        yield tmp_path / "home", Path(temporary), NetworkGuard(tmp_path)


@pytest.fixture
def driver(tmp_path, surroundings):
    home, temporary, guard = surroundings
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    plain |= {"HOME": str(home), "TMPDIR": str(temporary), "PYTHONPATH": str(REPOSITORY)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", DRIVER]
    with subprocess.Popen(
        command, env=guard.environment(plain), cwd=tmp_path, text=True, **pipes
    ) as process:
        yield process
        process.kill()


def test_it_stays_on_loopback_and_leaves_nothing_behind(driver, surroundings, tmp_path):
    home, temporary, guard = surroundings
    assert driver.stdout.readline() == "running\n"
    processes, sockets = process_tree(driver.pid), listening_sockets(driver.pid)
    output, errors = driver.communicate("\n")

    assert (driver.returncode, errors) == (0, "")
    assert json.loads(output) == [[3, str(home), str(tmp_path), sys.executable, os.nice(0)], []]
    assert len(sockets) > 3
    assert beyond_loopback(sockets) == []
    assert guard.attempts() == []
    assert jobs.survivors(processes) == []
    assert list(home.iterdir()) == []
    assert [path for path in temporary.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_it_dies_with_a_killed_driver(driver, surroundings, moment):
    if moment == "running":
        assert driver.stdout.readline() == "running\n"
    jobs.wait_until(lambda: len(process_tree(driver.pid)) > 3)
    processes = process_tree(driver.pid)
    driver.kill()
    jobs.wait_until(lambda: not jobs.survivors(processes), 15)
    assert list(surroundings[1].glob("isotrain-*")) == []


def test_ray_data_collects_no_usage_in_the_driver(monkeypatch):
    from ray.data._internal.usage.collector import usage_collection_disabled

    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    with isotrain.connect_ray():
        assert usage_collection_disabled()
    assert "RAY_USAGE_STATS_ENABLED" not in os.environ
