"""The rules by which a stall is judged, on a clock that the tests move."""

import errno
import importlib
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from isotrain.config.layout import Placement
from isotrain.workers import group
from isotrain.workers.base import Supervision
from isotrain.workers.heartbeat import Heartbeat, collectives_begun, take_heartbeat
from isotrain.workers.launchers import open_launcher
from isotrain.workers.stalls import StallMonitor
from isotrain.workers.watchdog import FolderBoard, watching_peers

STEPPING = Heartbeat(
    0, "host", 7, "training", False, False, 0, 0, 0.5, {"main": [("a.py", 3, "work")]}
)


class Watch:
    def __init__(self, timeout=None, workers=2, **settings):
        self.now = 0.0
        self.monitor = StallMonitor(range(workers), timeout, clock=lambda: self.now, **settings)

    def until_stall(self, *workers, seconds=5000):
        """Each worker is a function from the time to its changed fields, or to None if silent."""
        for tick in range(seconds):
            for rank, worker in enumerate(workers):
                if (fields := worker(tick)) is not None:
                    self.monitor.hear(rank, replace(STEPPING, number=self.now, **fields))
            self.now += 1
            if stall := self.monitor.check():
                return tick, stall
        return None, None


def stuck(**fields):
    return lambda tick: fields


def frozen(**fields):
    return lambda tick: None if tick else fields


@pytest.mark.parametrize(
    ("timeout", "fields", "seconds"),
    [
        (None, {}, 60),
        (None, {"slowest_step": 45.0}, 450),
        (None, {"slowest_step": None}, 1800),
        (None, {"phase": "evaluating"}, 600),
        (None, {"phase": "saving"}, 600),
        (None, {"phase": "saving", "slowest_step": 100.0}, 1000),
        (None, {"phase": "starting"}, 1800),
        (None, {"compiling": True}, 1800),
        (None, {"phase": "running"}, None),
        (5, {}, 5),
        (5, {"slowest_step": 45.0}, 5),
        (5, {"phase": "evaluating"}, 5),
        (5, {"phase": "saving"}, 5),
        (5, {"phase": "running"}, 5),
        (5, {"phase": "starting"}, 1800),
        (5, {"compiling": True}, 1800),
        (3000, {"phase": "starting"}, 3000),
        (5, {"phase": None}, None),
    ],
)
def test_the_worker_that_others_wait_for_is_named_after_the_time_for_its_work(
    timeout, fields, seconds
):
    waiting = stuck(**fields | {"collectives": 1, "compiling": False})
    when, stall = Watch(timeout).until_stall(waiting, stuck(**fields))
    assert when == seconds
    if seconds:
        assert stall.startswith(f"Worker 1 (process 7 on host) made no progress for {seconds} s")
        assert stall.endswith('File "a.py", line 3, in work')


@pytest.mark.parametrize(
    ("timeout", "phase", "seconds"),
    [(None, "training", 60), (None, "saving", 60), (None, "running", 600), (5, "starting", 5)],
)
def test_a_silent_worker_is_named_even_if_it_was_ahead(timeout, phase, seconds):
    ahead = frozen(phase=phase, collectives=9)
    when, stall = Watch(timeout).until_stall(ahead, stuck(phase=phase))
    assert when == seconds
    assert stall.startswith(f"Worker 0 (process 7 on host) did not answer for {seconds} s")


@pytest.mark.parametrize("fields", [{"importing": True}, {"phase": None}])
def test_a_short_time_out_allows_for_a_library_that_is_slow_to_load(fields):
    assert Watch(5).until_stall(frozen(**fields), stuck(**fields))[0] == 60


@pytest.mark.parametrize(("timeout", "seconds"), [(5, 5), (None, 60)])
@pytest.mark.parametrize("phase", ["training", "evaluating", "saving"])
@pytest.mark.parametrize(
    "last_heard", [{"phase": None}, {"phase": "starting"}, {"phase": "starting", "importing": True}]
)
def test_a_worker_that_falls_silent_just_after_its_start_gets_no_time_for_starting(
    timeout, seconds, phase, last_heard
):
    when, stall = Watch(timeout).until_stall(stuck(phase=phase), frozen(**last_heard))
    assert when == seconds
    assert stall.startswith(f"Worker 1 (process 7 on host) did not answer for {seconds} s")


def test_an_import_in_a_step_gets_its_time_while_the_others_train():
    assert Watch(5).until_stall(frozen(importing=True), stuck())[0] == 60


def test_waiting_for_a_worker_that_advances_is_no_stall():
    uploading = lambda tick: {"phase": "saving", "work_done": tick // 4}  # noqa: E731
    assert Watch(5).until_stall(stuck(collectives=1), uploading) == (None, None)


def test_a_long_start_is_no_stall_while_its_stack_changes():
    def loading(tick):
        return {"phase": "starting", "stacks": {"main": [("a.py", tick // 900, "load")]}}

    assert Watch(5).until_stall(stuck(phase="starting", collectives=1), loading) == (None, None)


def test_a_users_function_may_work_for_long_while_nobody_waits():
    working = stuck(phase="running")
    assert Watch(5).until_stall(working, working) == (None, None)


def test_workers_stuck_at_one_point_are_all_named():
    stall = Watch(5, workers=6).until_stall(*[stuck()] * 6)[1]
    assert stall.startswith("Workers 0 (process 7 on host), 1 (")
    assert "3 (process 7 on host) and 2 more made no progress" in stall


def test_a_worker_that_never_started_is_named():
    when, stall = Watch(5).until_stall(stuck(phase="starting"), lambda tick: None)
    assert (when, stall[:39]) == (1800, "Worker 1 (not started) made no progress")


def test_time_for_which_the_whole_job_was_suspended_does_not_count():
    watch = Watch(5)
    assert watch.until_stall(stuck(), stuck(), seconds=1) == (None, None)
    watch.now += 3600
    assert watch.monitor.check() is None


def test_a_finished_worker_may_be_silent():
    watch = Watch(5)
    watch.monitor.forget(0)
    assert watch.until_stall(frozen(), lambda tick: {"work_done": tick}) == (None, None)


def test_a_watcher_of_one_worker_does_not_judge_progress():
    assert Watch(5, workers=1, sees_all=False).until_stall(stuck()) == (None, None)


def test_torch_counts_the_collectives_of_every_whole_group(pool):
    def job(worker):
        whole, part = dist.new_group(backend="gloo"), dist.new_group([0], backend="gloo")
        before = collectives_begun()
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), group=whole)
        if worker.rank == 0:
            dist.all_reduce(torch.ones(1), group=part)
        begun = collectives_begun() - before
        dist.destroy_process_group(whole)
        dist.destroy_process_group(part)
        return group.gather(begun)

    assert pool.run(2, job) == [2, 2]


def heartbeat():
    with ThreadPoolExecutor(1) as other:
        return other.submit(take_heartbeat, threading.current_thread()).result()


def run_here(job):
    with open_launcher(Placement()) as launcher:
        return launcher.run(job, Supervision(Path()))


def test_a_heartbeat_tells_when_torch_is_compiling():
    seen = []

    def backend(graph, inputs):
        seen.append(heartbeat().compiling)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert [*seen, heartbeat().compiling] == [True, False]


def test_compiling_on_another_thread_counts_as_on_a_gpus_backward_pass():
    seen, working = [], threading.current_thread()

    def backend(graph, inputs):
        seen.append(other.submit(take_heartbeat, working).result().compiling)
        return graph

    with ThreadPoolExecutor(2) as other:
        other.submit(torch.compile(lambda x: x + 2, backend=backend), torch.ones(1)).result()
    assert seen == [True]


def test_a_full_disk_under_the_heartbeats_is_no_stall(tmp_path, monkeypatch):
    board, exits, tries = FolderBoard(tmp_path), [], threading.Semaphore(0)
    board.set("beat-0", pickle.dumps(replace(STEPPING, number=5)))

    def fill_after_one(key, value):
        tries.release()
        if board.check([key]):
            raise OSError(errno.ENOSPC, "No space left on device")
        FolderBoard.set(board, key, value)

    monkeypatch.setattr(board, "set", fill_after_one)
    monkeypatch.setattr(os, "_exit", exits.append)
    with watching_peers(board, "beat", 1, 2, timeout=2):
        for _ in range(10):  # Twice the timeout.
            tries.acquire()
    assert not exits


def test_only_an_import_inside_the_job_counts_as_importing(tmp_path, monkeypatch):
    (tmp_path / "imported_by_job.py").write_text(f"from {__name__} import *\nseen = heartbeat()")
    (tmp_path / "imported_program.py").write_text(
        f"from {__name__} import *\n"
        "def job(worker):\n"
        "    import imported_by_job\n"
        "    return imported_by_job.seen.importing, heartbeat().importing\n"
        "seen = run_here(job)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("imported_program").seen == (True, False)
