"""Only one run at a time holds a folder."""

import json
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from isotrain import InputError
from isotrain.runs import lock, retrying
from isotrain.runs.storage import Folder
from tests.support import s3
from tests.support.runs import wait_until


@pytest.fixture(scope="module")
def bucket():
    with s3.bucket() as url:
        yield url


@pytest.fixture
def folder(bucket):
    return Folder.at(f"{bucket}/{uuid.uuid4().hex}")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(retrying, "_FIRST_PAUSE_SECONDS", 0.001)


class SlowWrite:
    """Holds back the first request with `method` until `released` is set."""

    def __init__(self, method="PUT"):
        self.method, self.arrived, self.released = method, threading.Event(), threading.Event()

    def __call__(self, request, serve):
        if request.method == self.method and not self.arrived.is_set():
            self.arrived.set()
            self.released.wait(60)
        return serve()


def token_in(folder):
    return json.loads(folder.read(lock.LOCK))["token"]


@pytest.mark.slow
@pytest.mark.parametrize("expired", [False, True])
def test_of_two_runs_that_find_the_lock_free_the_slow_writer_loses(folder, expired):
    if expired:
        folder.write_json(lock.LOCK, {"holder": "a dead run", "token": "dead"})
    slow, lost = SlowWrite(), threading.Event()
    with s3.intercepted(slow), ThreadPoolExecutor() as threads, ExitStack() as held:
        late = threads.submit(held.enter_context, lock.hold(folder, print, print))
        assert slow.arrived.wait(60)
        token = held.enter_context(lock.hold(folder, print, lost.set))
        slow.released.set()
        with pytest.raises(InputError, match=r"Another run \(process \d+ on"):
            late.result()
        assert (token_in(folder), lost.is_set()) == (token, False)


@pytest.mark.slow
def test_a_late_renewal_does_not_take_the_lock_back(folder):
    slow, lost = SlowWrite(), threading.Event()
    with lock.hold(folder, print, lost.set) as first, s3.intercepted(slow):
        assert slow.arrived.wait(60)
        with lock.hold(folder, print, print) as second:
            slow.released.set()
            assert lost.wait(60)
            lock.require_held(folder, second)
        # The other run has finished and removed its lock.
        with pytest.raises(lock.LockLostError, match="no longer holds the lock"):
            lock.require_held(folder, first)


@pytest.mark.slow
def test_a_late_release_does_not_remove_the_next_runs_lock(folder):
    slow, first = SlowWrite("DELETE"), ExitStack()
    first.enter_context(lock.hold(folder, print, print))
    with s3.intercepted(slow) as seen, ThreadPoolExecutor() as threads:
        threads.submit(first.close)
        assert slow.arrived.wait(60)
        with lock.hold(folder, print, print) as token:
            slow.released.set()
            wait_until(lambda: any(request.method == "DELETE" for request, _ in seen))
            assert token_in(folder) == token


@pytest.mark.slow
def test_a_write_whose_answer_was_lost_is_not_taken_for_another_runs(folder):
    lost = threading.Event()

    def handle(request, serve):
        answer = serve()
        went_through = request.method == "PUT" and answer.status_code == 200
        return s3.error(500, "InternalError") if went_through else answer

    with s3.intercepted(handle) as seen, lock.hold(folder, print, lost.set) as token:
        wait_until(lambda: sum(answer.status_code == 412 for _, answer in seen) >= 3)
        lock.require_held(folder, token)
    assert not lost.is_set()


@pytest.mark.slow
def test_stores_without_conditions_still_have_a_lock(folder, tmp_path):
    def handle(request, serve):
        conditional = "If-Match" in request.headers or "If-None-Match" in request.headers
        return s3.error(501, "NotImplemented") if conditional else serve()

    for place in (folder, Folder.at(f"memory://{tmp_path.name}")):
        with s3.intercepted(handle):
            with lock.hold(place, print, print) as token:
                wait_until(lambda at=place: json.loads(at.read(lock.LOCK))["renewal"] > 1)
                assert token_in(place) == token
            wait_until(lambda at=place: not at.has(lock.LOCK))


FORKS_AND_DIES = """
import os, sys
from isotrain.runs import lock, storage

with lock.hold(storage.Folder.at(sys.argv[1]), print, print):
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        sys.stdin.read()
    os._exit(0)
"""


def test_a_forked_child_does_not_keep_a_dead_runs_lock(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKS_AND_DIES, tmp_path], **pipes) as run:
        child = psutil.Process(int(run.stdout.readline()))
        run.wait()
        with lock.hold(Folder.at(tmp_path), print, print):
            assert child.status() != psutil.STATUS_ZOMBIE
