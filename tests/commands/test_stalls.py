"""Real workers that freeze, hang or fall behind."""

import os
import signal
import subprocess
import threading
import time
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest

import isotrain
from isotrain.commands import supervising
from isotrain.engine import saving
from isotrain.errors import WorkerLostError
from isotrain.events import Notice
from isotrain.runs.speeds import WorkerSpeed, slow_workers
from isotrain.strategies.objective import Objective
from isotrain.workers import group, stalls
from tests.support.network import loopback_torchrun, process_tree
from tests.support.runs import (
    Run,
    before_the_job,
    flags,
    interrupted_at,
    start,
    wait_for_training,
    wait_until,
)

TIMEOUT = 5
OPTIONS = {"dropout": 0.3, "max_steps": 12, "save_steps": 2, "exact": True}


def wait_for_ever():
    threading.Event().wait()


def freeze():
    time.sleep(1.5)  # So that the last heartbeat shows this function.
    os.kill(os.getpid(), signal.SIGSTOP)


def once(marker, rank, fault):
    def interrupt(worker):
        if worker.rank == rank and not marker.exists():
            marker.touch()
            fault()

    return interrupt


@pytest.fixture
def notices(monkeypatch):
    said = []
    monkeypatch.setattr(supervising, "Notice", lambda text: said.append(text) or Notice(text))
    return said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rank", "layout"),
    [
        (freeze, 1, {"workers": 2}),
        (wait_for_ever, 0, {"workers": 2, "strategy": "fsdp"}),
        (freeze, 1, {"workers": 2, "launcher": "ray"}),
        pytest.param(wait_for_ever, 1, {"workers": 2, "launcher": "ray"}, marks=pytest.mark.full),
        pytest.param(freeze, 0, {}, marks=pytest.mark.full),
        pytest.param(wait_for_ever, 2, {"workers": 3}, marks=pytest.mark.full),
    ],
)
def test_a_stalled_worker_is_named_with_its_stack_and_restarted(
    train, tmp_path, monkeypatch, notices, fault, rank, layout
):
    expected = train("classification", **OPTIONS)
    before_the_job(monkeypatch, interrupted_at(7, once(tmp_path / "marker", rank, fault)))
    run = train("classification", max_failures=1, stall_timeout=TIMEOUT, **OPTIONS, **layout)
    [restart] = [text for text in notices if text.startswith("Restarting")]
    assert restart.startswith(f"Restarting from the last checkpoint. Worker {rank} (process ")
    assert f"for {TIMEOUT} s while training" in restart
    assert f", in {fault.__name__}\n" in restart
    assert not psutil.pid_exists(int(restart.split("(process ")[1].split()[0]))
    assert run.record["layouts"][1]["first_step"] in (5, 7)
    assert (run.model_bytes, run.steps) == (expected.model_bytes, expected.steps)


@pytest.mark.slow
def test_a_save_that_hangs_ends_the_run_and_shows_the_saving_thread(train, monkeypatch):
    def change(worker):
        hanging = mock.patch.object(saving, "write_slices", side_effect=lambda *_: wait_for_ever())
        return hanging if worker.rank == 1 else nullcontext()

    before_the_job(monkeypatch, change)
    with pytest.raises(WorkerLostError, match=r"^Worker 1 .* while saving") as raised:
        train("classification", workers=2, stall_timeout=TIMEOUT, **OPTIONS)
    assert ", in wait_for_ever\n" in str(raised.value).partition("(checkpoint) now:")[2]
    assert "Run the same command again" in str(raised.value)


def test_a_stall_in_the_users_own_process_is_announced_and_waited_out(train, monkeypatch):
    said = []

    def notice(text):
        said.append(text)
        return Notice(text)

    monkeypatch.setattr(stalls, "_SHORTEST_SECONDS", 3)
    monkeypatch.setattr(stalls, "_STEPS_ALLOWED", 0)
    monkeypatch.setattr("isotrain.workers.in_process.Notice", notice)
    before_the_job(monkeypatch, interrupted_at(3, lambda worker: wait_until(lambda: said)))
    assert train("classification", max_steps=4).steps == [1, 2, 3, 4]
    assert ", in wait_until\n" in said[0]


@pytest.mark.slow
def test_a_launched_function_that_keeps_the_others_waiting_starts_again(tmp_path, pooled_workers):
    def function(interrupt):
        interrupt(isotrain.current_worker())
        return group.gather("met")

    interrupt = once(tmp_path / "marker", 1, wait_for_ever)
    result = isotrain.launch(function, interrupt, workers=2, stall_timeout=TIMEOUT, max_failures=1)
    assert result.value == ["met", "met"]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.full)])
def test_torchrun_restarts_after_a_frozen_worker(train, tmp_path, rank):
    options = train.options("classification", **OPTIONS | {"max_steps": 100})
    run = Run(options["output_dir"])
    command, variables = loopback_torchrun(2, tmp_path)
    command += ["--max-restarts=1", "--shutdown-timeout=1", "-m", "isotrain", "train"]
    command += flags(options | {"stall_timeout": TIMEOUT})
    settings = {"env": os.environ | variables, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **settings) as agent:
        wait_until(lambda: run.saved_steps, agent)
        workers = {p.environ()["RANK"]: p for p in psutil.Process(agent.pid).children()}
        workers[str(rank)].suspend()
        errors = agent.communicate(timeout=300)[1]
    assert agent.returncode == 0, errors
    assert f"Error: Worker {rank} (process {workers[str(rank)].pid} on " in errors
    assert f"The stack of worker {rank}" in errors
    expected = train("classification", **options | {"output_dir": tmp_path / "alone"})
    assert (run.model_bytes, run.steps) == (expected.model_bytes, expected.steps)


@pytest.mark.full
def test_by_default_a_frozen_worker_ends_a_run_that_was_told_to_stop(train):
    options = train.options("classification", max_steps=5000, workers=2)
    with start("train", *flags(options)) as driver:
        wait_for_training(driver)
        wait_until(lambda: len(Run(options["output_dir"]).steps) > 100, driver)
        frozen = process_tree(driver.pid)[-1]
        frozen.suspend()
        driver.terminate()
        errors = driver.communicate(timeout=600)[1]
    assert driver.returncode == 1
    assert f"(process {frozen.pid} on " in errors
    assert not frozen.is_running()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_a_slow_worker_is_named_in_the_report(train, monkeypatch, strategy):
    def change(worker):
        def forward(self, *arguments, real=Objective.forward):
            time.sleep(0.3 * worker.rank)
            return real(self, *arguments)

        return mock.patch.object(Objective, "forward", forward)

    before_the_job(monkeypatch, change)
    run = train("classification", workers=2, strategy=strategy, max_steps=6)
    page = (run.folder / "report.html").read_text()
    assert (page.count("Worker 1 on "), page.count("Worker 0 on ")) == (1, 0)


@pytest.mark.parametrize(
    ("work", "slow"),
    [
        ([(100, 10), (100, 11), (100, 14)], []),
        ([(100, 10), (300, 30)], []),
        ([(100, 10), (0, 0), (100, 11), (50, 11)], [(3, 2.0)]),
        ([(100, 30), (100, 10)], [(0, 3.0)]),
        ([(100, 0.03), (100, 0.01)], []),
        ([(0, 0), (0, 0)], []),
    ],
)
def test_a_worker_is_slow_by_its_time_for_each_token(work, slow):
    speeds = [WorkerSpeed(host="h", tokens=tokens, seconds=seconds) for tokens, seconds in work]
    assert [(each.rank, round(each.ratio, 6)) for each in slow_workers(speeds)] == slow
