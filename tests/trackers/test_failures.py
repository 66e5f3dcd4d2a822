"""A tracker that raises, dies, hangs or has no server costs one notice, and nothing else."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from isotrain.errors import RunError
from isotrain.events import Evaluated, Notice, StepFinished, TrainingStarted
from isotrain.runs.record import require_record
from isotrain.runs.storage import Folder
from isotrain.trackers import relay
from isotrain.trackers.tracking import tracking
from tests.support import servers
from tests.support.runs import before_the_job, interrupted_at, rewind, wait_until
from tests.support.trackers import in_mlflow, in_tensorboard

OPTIONS = {"max_steps": 6, "eval_fraction": 0.2, "eval_steps": 2, "quiet": False}


def tracker_processes():
    found = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in found if "isotrain.trackers" in str(each.cmdline())]


def complaints(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if " failed, which " in line]


@pytest.mark.parametrize(
    ("number", "reason"),
    [(signal.SIGKILL, "its process ended with status -9"), (signal.SIGSTOP, "did not answer")],
)
def test_a_tracker_that_dies_or_hangs_changes_nothing_and_is_filled_in_later(
    train, tmp_path, monkeypatch, capsys, number, reason
):
    options = OPTIONS | {"report_to": "tensorboard", "output_dir": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr(relay, "PATIENCE_SECONDS", 0.2)
        before_the_job(
            patch, interrupted_at(3, lambda _: tracker_processes()[0].send_signal(number))
        )
        run = train("classification", 0.2, **options)
    [complaint] = complaints(capsys)
    assert reason in complaint
    assert not tracker_processes()
    assert run.model_bytes == train("classification", 0.2, **OPTIONS).model_bytes
    in_tensorboard(train("classification", 0.2, **options)).assert_matches(run)


@contextmanager
def tracked(run, name):
    """Track a stored run as if it were training. Yields the listener and the notices."""
    folder, notices = Folder.at(run.folder), []
    record = require_record(folder).model_copy(update={"status": "running"})

    def emit(event):
        if isinstance(event, Notice):
            notices.append(event.text)

    with tracking([name], folder, record, emit) as track:
        yield track, notices


def test_a_hung_tracker_never_makes_the_training_wait(train, monkeypatch):
    monkeypatch.setattr(relay, "PATIENCE_SECONDS", 0.2)
    with tracked(train("classification", max_steps=1), "tensorboard") as (track, notices):
        tracker_processes()[0].suspend()
        for step in range(1, 20_000):  # Far more than a pipe holds.
            track(StepFinished({"step": step, "loss": 1.0}))
    assert ["did not answer" in notice for notice in notices] == [True]


def test_a_tracker_that_raised_catches_up_once_it_can(train):
    run = rewind(train("classification", **OPTIONS, save_steps=2, keep_checkpoints=3), 2)
    (blocker := run.folder / "tensorboard").touch()
    with tracked(run, "tensorboard") as (track, notices):
        track(TrainingStarted(4, 6, 1, 1))
        wait_until(lambda: notices)
        blocker.unlink()
        for line in run.lines:  # Some of these are in the history too.
            scores = {name.removeprefix("eval_"): line[name] for name in line.keys() - {"step"}}
            track(StepFinished(line) if "loss" in line else Evaluated(line["step"], scores))
    assert "FileExistsError" in notices[0]
    assert [notice.split()[2] for notice in notices] == ["failed,", "the", "has"]
    in_tensorboard(run).assert_matches(run)


def test_a_resume_that_fails_before_its_first_step_leaves_the_saved_steps(train):
    run = rewind(train("classification", max_steps=4, save_steps=2), 2)
    with pytest.raises(MemoryError), tracked(run, "tensorboard"):
        raise MemoryError
    assert in_tensorboard(run).steps() == [1, 2]


def test_no_later_step_is_sent_if_the_earlier_ones_cannot_be_read(train, monkeypatch):
    def unreadable(_):
        raise RunError("Can't read metrics.jsonl")

    monkeypatch.setattr("isotrain.trackers.tracking.read_metrics", unreadable)
    with tracked(run := train("classification", max_steps=2), "tensorboard") as (track, notices):
        track(TrainingStarted(2, 3, 1, 1))
        track(StepFinished({"step": 3, "loss": 1.0}))
    assert sum("Can't read metrics.jsonl" in notice for notice in notices) == 1
    assert in_tensorboard(run).steps() == []


@pytest.mark.slow
@pytest.mark.parametrize("silent", [False, pytest.param(True, marks=pytest.mark.full)])
def test_steps_that_a_dead_server_missed_are_sent_by_the_resume(
    train, stores, tmp_path, monkeypatch, capsys, silent
):
    options = OPTIONS | {"report_to": "mlflow", "output_dir": tmp_path / "run", "save_steps": 3}
    with servers.dead_port(silent=silent) as host, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://ann:s3cr3t-value@{host}")
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        run = train("classification", **options)
    [complaint] = complaints(capsys)
    assert (host in complaint, "s3cr3t" in complaint) == (True, False)
    rewind(run, 3)
    train("classification", **options)
    [stored] = stores.mlflow()
    stored.assert_matches(run)


@pytest.mark.full
def test_runs_that_start_together_create_a_new_store_once(train, tmp_path):
    first, second = (train("classification", max_steps=2, seed=seed) for seed in (1, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        with tracked(first, "mlflow") as (_, notices), tracked(second, "mlflow") as (_, others):
            pass
    assert ["the metrics go to" in notice for notice in notices + others] == [True, True]
    assert [run.steps() for run in in_mlflow(tmp_path / "mlflow.db", tmp_path.name)] == [[1, 2]] * 2


@pytest.mark.full
def test_runs_that_start_together_create_one_experiment_in_a_folder(train, tmp_path, monkeypatch):
    first, second = (train("classification", max_steps=2, seed=seed) for seed in (1, 2))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "my store").as_uri())
    with tracked(first, "mlflow"), tracked(second, "mlflow"):
        pass
    one, other = tmp_path.glob("my store/*/*/metrics")
    assert one.parents[1] == other.parents[1]


SERVER = """
import os, sys
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["_MLFLOW_SERVER_FILE_STORE"] = os.environ["MLFLOW_TRACKING_URI"] = sys.argv[1]
os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = os.getcwd()
from mlflow.server import app
from werkzeug.serving import make_server

server = make_server("127.0.0.1", int(sys.argv[2]), app)
print(flush=True)
server.serve_forever()
"""


@contextmanager
def mlflow_server(database, port):
    command = [sys.executable, "-c", SERVER, f"sqlite:///{database}", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            yield
        finally:
            server.kill()


@pytest.mark.full
def test_a_server_that_comes_back_gets_the_steps_that_it_missed(train, stores, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    run = rewind(train("classification", max_steps=4, save_steps=2), 2)
    with tracked(run, "mlflow") as (track, notices):
        with mlflow_server(stores.database, port):
            track(TrainingStarted(2, 4, 1, 1))
            wait_until(lambda: any("go to" in notice for notice in notices))
            wait_until(lambda: stores.mlflow()[0].steps() == [1, 2])
        track(StepFinished(run.lines[2]))
        wait_until(lambda: any("failed" in notice for notice in notices))
        with mlflow_server(stores.database, port):
            track(StepFinished(run.lines[3]))
            wait_until(lambda: len(stores.mlflow()[0].steps()) >= 4)
    [stored] = stores.mlflow()
    stored.assert_matches(run)
    assert sum("failed" in notice for notice in notices) == 1
