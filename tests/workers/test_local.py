import functools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from isotrain.config.layout import Placement
from isotrain.errors import InputError, StoppedError, WorkerError, WorkerLostError
from isotrain.events import Restarting
from isotrain.workers.base import Supervision
from isotrain.workers.launchers import open_launcher
from isotrain.workers.machine import usable_cores
from tests.support.network import NetworkGuard, beyond_loopback, listening_sockets, process_tree
from tests.workers import jobs


def local(workers=2, **options):
    return open_launcher(Placement(workers=workers, device="cpu", **options), restartable=True)


@pytest.fixture
def pooled(pool, monkeypatch):
    pool.install(monkeypatch)


@pytest.fixture
def leaves_nothing(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    before = set(process_tree(os.getpid()))
    yield
    assert set(process_tree(os.getpid())) <= before
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize("workers", [2, 3])
def test_workers_form_a_group_and_talk_to_the_driver(pooled, tmp_path, capfd, workers):
    events = []
    with local(workers) as launcher:
        description = launcher.run(jobs.describe, Supervision(tmp_path, events.append))
    assert description == {
        "sum": sum(range(workers + 1)),
        "threads": max(1, usable_cores() // workers),
        "environment": ["0", str(workers), "0", str(workers), "1"],
    }
    for rank in range(workers):
        assert [count for sender, count in events if sender == rank] == [0, 1, 2]
        assert (tmp_path / f"worker-{rank}.log").read_text() == f"printed by worker {rank}\n"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("by_signal", [False, True])
def test_the_driver_or_a_sigterm_to_a_worker_asks_for_a_stop(pooled, tmp_path, by_signal):
    def on_event(pid):
        os.kill(pid, signal.SIGTERM) if by_signal else supervision.stop.set()

    def job(worker):
        if worker.rank == 0:
            worker.emit(os.getpid())
        jobs.wait_until(lambda: jobs.total_of(worker.stop_requested()))
        raise StoppedError("wound up")

    supervision = Supervision(tmp_path, on_event)
    with local() as launcher:
        with pytest.raises(StoppedError, match="wound up"):
            launcher.run(job, supervision)
        assert not launcher.run(lambda worker: worker.stop_requested(), Supervision(tmp_path))


def test_a_stopped_worker_does_not_cut_short_a_peer_that_is_still_saving(pooled, tmp_path):
    def job(worker):
        if worker.rank == 0:
            threading.Event().wait(3)
            (tmp_path / "saved").touch()
        raise StoppedError("wound up")

    with local() as launcher, pytest.raises(StoppedError):
        launcher.run(job, Supervision(tmp_path))
    assert (tmp_path / "saved").exists()


def test_isotrains_own_errors_come_back_as_themselves(pooled, tmp_path):
    with local() as launcher, pytest.raises(InputError, match=r"^no such column$"):
        launcher.run(jobs.refuse, Supervision(tmp_path))


@pytest.mark.slow
def test_an_exception_ends_the_run_with_that_workers_traceback(leaves_nothing, tmp_path):
    events = []
    with local() as launcher, pytest.raises(WorkerError) as raised:
        launcher.run(jobs.last_worker_raises, Supervision(tmp_path, events.append, max_failures=3))
    assert str(raised.value).startswith("Worker 1 failed")
    assert "in last_worker_raises" in str(raised.value)
    assert str(raised.value).endswith("ValueError: row 7 is bad")
    assert events == []


@pytest.mark.slow
def test_a_killed_worker_is_named_and_its_peers_are_not_blamed(leaves_nothing, tmp_path):
    job = functools.partial(jobs.last_worker_dies_once, tmp_path / "died")
    with local() as launcher, pytest.raises(WorkerLostError, match=r"Worker 1 .*SIGKILL.*memory"):
        launcher.run(job, Supervision(tmp_path))


@pytest.mark.slow
def test_a_lost_worker_is_restarted_up_to_the_limit(leaves_nothing, tmp_path):
    events = []
    supervision = Supervision(tmp_path, events.append, max_failures=1)
    with local(1) as launcher:
        job = functools.partial(jobs.last_worker_dies_once, tmp_path / "died")
        assert launcher.run(job, supervision) == 1
        with pytest.raises(WorkerLostError, match="exited with status 3"):
            launcher.run(lambda worker: os._exit(3), supervision)
    assert [type(event) for event in events] == [Restarting, Restarting]


@pytest.mark.slow
def test_an_interrupt_ends_the_workers_and_what_they_started(leaves_nothing, tmp_path):
    helpers = []

    def job(worker):
        worker.emit(subprocess.Popen(["sleep", "600"]).pid)
        threading.Event().wait()

    def on_event(pid):
        helpers.append(psutil.Process(pid))
        raise KeyboardInterrupt

    with local(1) as launcher, pytest.raises(KeyboardInterrupt):
        launcher.run(job, Supervision(tmp_path, on_event))
    jobs.wait_until(lambda: not jobs.survivors(helpers), 15)


def test_work_that_cannot_be_pickled_is_refused(leaves_nothing, tmp_path):
    lock = threading.Lock()
    with local() as launcher, pytest.raises(InputError, match="can't be sent"):
        launcher.run(lambda worker: lock, Supervision(tmp_path))


def test_a_map_streams_in_order_and_loads_once_a_worker(pooled, tmp_path):
    with local() as launcher:
        loads = jobs.check_streams_in_order(
            lambda items: launcher.map(jobs.load_squarer, items, tmp_path)
        )
        assert len(loads) == len({pid for pid, _ in loads}) == 2
        assert list(launcher.map(jobs.load_squarer, [], tmp_path)) == []
        large = [bytes([n]) * 2**22 for n in range(10)]
        assert list(launcher.map(lambda device: bytes, large, tmp_path)) == large


@pytest.mark.slow
def test_a_failed_or_abandoned_map_leaves_no_worker(leaves_nothing, tmp_path):
    with local(1) as launcher:
        with pytest.raises(InputError, match=r"^line 9 is bad$"):
            list(launcher.map(jobs.load_squarer, [1, -1, 2], tmp_path))
        abandoned = launcher.map(jobs.load_squarer, range(1, 99), tmp_path)
        assert next(abandoned)[0] == 1


# No `__main__` guard, and a job that exists only in the script.
DRIVER = """
from pathlib import Path
from isotrain.config.layout import Placement
from isotrain.workers.launchers import open_launcher
from isotrain.workers.base import Supervision

def job(worker):
    import time, torch.distributed as dist
    dist.barrier()
    if worker.rank == 0:
        worker.emit("running")
        time.sleep(600)
    dist.barrier()

with open_launcher(Placement(workers=2, device="cpu")) as launcher:
    launcher.run(job, Supervision(Path("logs"), lambda event: print(event, flush=True)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starting", "in a collective"])
def test_workers_stay_on_loopback_and_die_with_a_killed_driver(tmp_path, moment):
    guard = NetworkGuard(tmp_path)
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER],
        env=guard.environment() | {"TMPDIR": str(tmp_path / "tmp")},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    ) as driver:
        try:
            jobs.wait_until(lambda: len(process_tree(driver.pid)) >= 2)
            if moment == "in a collective":
                assert driver.stdout.readline() == b"running\n"
                sockets = listening_sockets(driver.pid)
                assert sockets
                assert beyond_loopback(sockets) == []
                for worker in psutil.Process(driver.pid).children(recursive=True):
                    assert os.getpgid(worker.pid) != os.getpgid(driver.pid)
            processes = process_tree(driver.pid)
        finally:
            driver.kill()
    jobs.wait_until(lambda: not jobs.survivors(processes), 15)
    assert list((tmp_path / "tmp").glob("isotrain-*")) == []
    assert guard.attempts() == []


@pytest.mark.slow
def test_two_runs_at_once_do_not_meet(tmp_path):
    both_running = threading.Barrier(2, timeout=120)

    def run(value):
        def job(worker):
            if worker.rank == 0:
                worker.emit("running")
            jobs.wait_until(lambda: jobs.total_of(worker.stop_requested()))
            return jobs.total_of(value)

        def on_event(event):
            both_running.wait()
            supervision.stop.set()

        supervision = Supervision(tmp_path / str(value), on_event)
        with local() as launcher:
            return launcher.run(job, supervision)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, [1, 10])) == [2, 20]
