import os
from pathlib import Path

import pytest

from isotrain.config.layout import Placement
from isotrain.errors import StoppedError
from isotrain.workers.launchers import open_launcher
from isotrain.workers.launchers.base import Supervision


def surroundings(worker):
    return os.getpid(), Path.cwd(), os.environ.get("COLOUR")


def stop(worker):
    raise StoppedError("stopped")


def test_pooled_workers_are_reused_and_follow_the_driver(pool, monkeypatch, tmp_path):
    pid, _, colour = pool.run(2, surroundings)
    assert colour is None
    with pytest.raises(StoppedError):
        pool.run(2, stop)

    pool.install(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "teal")
    with open_launcher(Placement(workers=2, device="cpu")) as launcher:
        assert launcher.run(surroundings, Supervision(tmp_path)) == (pid, tmp_path, "teal")
        pids = launcher.map(lambda device: lambda item: os.getpid(), range(20), tmp_path)
        assert pid in list(pids)
