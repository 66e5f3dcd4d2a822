"""The program itself, as a process: signals, kills, a terminal, torchrun and the network."""

import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest

from scripts.soak import soak
from tests.support.network import (
    NetworkGuard,
    beyond_loopback,
    listening_sockets,
    loopback_torchrun,
    process_tree,
)
from tests.support.runs import (
    Run,
    assert_same_run,
    before_the_job,
    flags,
    killed_once_at,
    start,
    wait_for_training,
    wait_until,
)

pytestmark = pytest.mark.slow


def still_running(processes):
    alive = psutil.wait_procs(processes, timeout=15)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("number", "workers"),
    [
        (signal.SIGINT, 1),
        (signal.SIGTERM, 2),
        pytest.param(signal.SIGINT, 2, marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, 1, marks=pytest.mark.full),
    ],
)
def test_a_signal_saves_and_stops_a_run_that_stays_on_loopback(train, tmp_path, number, workers):
    options = train.options("causal-lm", 0.3, max_steps=60, workers=workers)
    run, guard = Run(options["output_dir"]), NetworkGuard(tmp_path)
    online = {
        name: value for name, value in guard.environment().items() if name != "HF_HUB_OFFLINE"
    }
    with start("train", *flags(options), env=online) as driver:
        wait_until(lambda: run.steps, driver)
        processes = process_tree(driver.pid)
        processes[-1].suspend()  # Or the run may be over before the signal comes.
        wait_for_training(driver)
        sockets = listening_sockets(driver.pid)
        driver.send_signal(number)
        processes[-1].resume()
        output, errors = driver.communicate(timeout=60)
    assert (driver.returncode, output, run.record["status"]) == (1, "", "stopped")
    assert f"Stopped after step {run.steps[-1]}, which is saved" in errors
    assert run.saved_steps == run.steps[-1:]
    assert (still_running(processes), beyond_loopback(sockets), guard.attempts()) == ([], [], [])

    unbroken = train("causal-lm", **options | {"output_dir": tmp_path / "unbroken"})
    assert train("causal-lm", **options).model_bytes == unbroken.model_bytes


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_process(train, number):
    options = train.options("classification", workers=2, max_steps=3)
    with start("train", *flags(options)) as driver:
        wait_until(lambda: len(process_tree(driver.pid)) >= 2, driver)
        processes = process_tree(driver.pid)
        driver.send_signal(number)
        assert "Traceback" not in driver.communicate(timeout=15)[1]
    assert still_running(processes) == []
    assert train("classification", **options).steps == [1, 2, 3]


def test_a_killed_worker_is_restarted_from_the_last_checkpoint(train, tmp_path, monkeypatch):
    options = {"dropout": 0.3, "max_steps": 12, "save_steps": 2}
    expected = train("classification", **options)
    before_the_job(monkeypatch, killed_once_at(7, tmp_path / "killed"))
    run = train("classification", max_failures=1, **options)
    assert run.record["layouts"][1]["first_step"] in (5, 7)
    assert (run.model_bytes, run.steps) == (expected.model_bytes, expected.steps)


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="The soak mounts a disk to fill.")


@needs_root
def test_seeded_faults_lose_nothing(tmp_path):
    script = [("local", "kill the driver", "save"), ("local", "fill the disk", "step")]
    tally = soak(tmp_path, faults=2, seed=1, steps=40, script=script)
    assert tally["fault: kill the driver"] == tally["fault: fill the disk"] == 1
    retries = tally["runs that ended before their fault"]
    assert tally["runs finished with the same bytes"] - retries == 1


@pytest.mark.full
@needs_root
def test_faults_during_the_export_lose_nothing(tmp_path):
    faults = "kill the driver", "fill the disk", "kill the driver"
    script = [("local", fault, "export") for fault in faults]
    tally = soak(tmp_path, faults=3, seed=3, steps=24, script=script)
    assert tally["moment: export"] == 3
    assert tally["runs finished with the same bytes"] >= 1


SLOW_SAVE = """
import pathlib, time, torch, isotrain
from isotrain.engine import saving

def build():
    def write_slices(*arguments, real=saving.write_slices):
        pathlib.Path("saving").touch()
        while not pathlib.Path("signalled").exists():
            time.sleep(0.01)
        return real(*arguments)

    saving.write_slices = write_slices
    return torch.nn.Linear(2, 1)

isotrain.train(
    model=build, loss=lambda model, batch: (model(batch).square().sum(), len(batch)),
    train_data=list(torch.ones(64, 2)), max_steps=10**6, global_batch_size=8,
    workers=2, dataloader_workers=1, output_dir="run",
)
"""


@pytest.mark.parametrize(
    "second", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.full)]
)
def test_only_ctrl_c_aborts_the_save_that_a_sigterm_to_every_process_began(tmp_path, second):
    run = Run(tmp_path / "run")
    command = [sys.executable, "-c", SLOW_SAVE]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as driver:
        wait_for_training(driver)
        wait_until(lambda: run.steps, driver)
        processes = process_tree(driver.pid)
        assert (
            len(processes) == 6
        )  # The driver, the fork server, and two workers with a loader each.
        for process in processes:
            process.terminate()
        wait_until((tmp_path / "saving").exists, driver)
        for process in processes if second == signal.SIGTERM else processes[:1]:
            process.send_signal(second)
        if second == signal.SIGTERM:
            (tmp_path / "signalled").touch()
        errors = driver.communicate(timeout=120)[1]
    assert run.record["status"] == "stopped", errors
    assert run.saved_steps == (run.steps[-1:] if second == signal.SIGTERM else [])
    assert still_running(processes) == []


@pytest.mark.parametrize(
    "task", ["classification", pytest.param("causal-lm", marks=pytest.mark.full)]
)
def test_torchrun_gives_the_same_run(train, tiny, tmp_path, task):
    options = train.options(task, 0.3, max_steps=20, eval_data=tiny.data(task, 5))
    command, variables = loopback_torchrun(2, tmp_path)
    command += ["-m", "isotrain", "train", *flags(options)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The model is in") == done.stderr.count("Step 20/20") == 1
    run = Run(options["output_dir"])
    assert [(use["launcher"], use["workers"]) for use in run.record["layouts"]] == [("torchrun", 2)]
    assert_same_run(run, train(task, **options | {"output_dir": tmp_path / "alone"}))


def test_a_terminal_gets_a_bar_and_library_chatter_goes_to_the_log(train):
    options = train.options("classification", max_steps=30)
    terminal, its_other_end = pty.openpty()
    settings = {"stderr": its_other_end, "env": os.environ | {"TERM": "xterm", "COLUMNS": "100"}}
    with (
        start("train", *flags(options), **settings) as driver,
        os.fdopen(terminal, "rb", 0) as screen,
    ):
        os.close(its_other_end)
        shown = b""
        try:
            while chunk := screen.read(4096):
                shown += chunk
        except OSError:  # How Linux says that the other end has closed.
            pass
    assert driver.returncode == 0
    assert re.search(
        r"Step \d+/30 .*━.* loss \d\.\d+, [\d,]+ tokens/s, \d+:\d\d left", shown.decode()
    )
    assert "classifier.weight" not in shown.decode()
    assert "classifier.weight" in (options["output_dir"] / "logs" / "driver.log").read_text()
