"""A killed run is told from a live one, without disturbing either."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

from isotrain.runs import liveness, lock
from isotrain.runs.record import Start, require_record
from isotrain.runs.storage import Folder
from tests.support import s3

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2" / "run"
HOLDER = """
import sys
from isotrain.runs import lock, storage
with lock.hold(storage.Folder.at(sys.argv[1]), print, print):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)


@pytest.fixture
def run(tmp_path):
    shutil.copy(FIXTURE / "run.json", tmp_path)
    return Folder.at(tmp_path)


def state(folder, machine=None):
    record = require_record(folder)
    record.start = machine and Start(machine=machine)
    return liveness.state_of(folder, record)


def files(folder):
    paths = [folder.local_path, *folder.local_path.iterdir()]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_a_run_is_running_until_its_process_is_killed(run):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, run.url], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert state(run) == state(run, liveness.this_machine()) == "running"
        holder.kill()
    before = files(run)
    assert state(run) == state(run, liveness.this_machine()) == "dead"
    assert files(run) == before


def test_looking_at_a_copy_without_a_lock_makes_no_file(run):
    before = files(run)
    assert state(run) == state(run, "another machine") == "dead"
    assert files(run) == before


def test_a_run_that_ends_while_it_is_looked_at_is_not_dead(run):
    stale = require_record(run)
    stale.model_copy(update={"status": "finished"}).save(run)
    assert liveness.state_of(run, stale) == "finished"


def test_a_starting_run_waits_for_one_who_is_looking(run):
    with (run.local_path / lock.LOCK).open("w") as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        assert state(run) == "dead"
        threading.Timer(0.1, fcntl.flock, (looking, fcntl.LOCK_UN)).start()
        with lock.hold(run, print, print):
            assert state(run) == "running"


@pytest.mark.parametrize("clock_ahead", [0, 600, -600])
def test_a_run_is_seen_from_a_machine_whose_mount_hides_locks(run, monkeypatch, clock_ahead):
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + clock_ahead)
    with lock.hold(run, print, print):
        # The holder goes on with a file that this process doesn't see as locked.
        (run.local_path / lock.LOCK).unlink()
        (run.local_path / lock.LOCK).touch()
        assert state(run, "another machine") == "running"
    assert state(run, "another machine") == "dead"


def test_a_run_that_died_long_ago_elsewhere_needs_no_wait(run, monkeypatch):
    run.write(lock.LOCK, b"")
    os.utime(run.local_path / lock.LOCK, (1, 1))
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("waited"))
    assert state(run, "another machine") == "dead"


@pytest.mark.slow
def test_a_run_on_a_store_is_running_while_its_lease_is_renewed(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    with s3.bucket() as url:
        folder = Folder.at(f"{url}/{uuid.uuid4().hex}")
        folder.write("run.json", (FIXTURE / "run.json").read_bytes())
        with lock.hold(folder, print, print):
            assert state(folder) == "running"
            left_behind = json.loads(folder.read(lock.LOCK))
        folder.write_json(lock.LOCK, left_behind)
        with s3.intercepted() as seen:
            assert state(folder) == "dead"
        assert {request.method for request, _ in seen} <= {"GET", "HEAD"}
