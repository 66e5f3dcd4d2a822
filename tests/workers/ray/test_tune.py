"""Drivers side by side on Ray Tune. They train nothing, so they start quickly."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import ray

from isotrain.config.layout import Placement
from isotrain.events import Notice
from isotrain.workers.base import Supervision
from isotrain.workers.ray.launcher import RayLauncher

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_trials_use_a_node_that_joins_and_outlive_a_driver_that_is_killed(
    cluster, tmp_path, monkeypatch
):
    def driver(number, emit, stop):
        node = ray.get_runtime_context().get_node_id()
        emit(Notice(f"{node} {Path.cwd()} {os.environ['SET_LATE']}"))
        Path(f"started-{number}").touch()
        while not Path("started-2").exists():  # The third starts only if the cluster grows.
            time.sleep(0.1)
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def receive(number, event):
        heard[number] = event.text
        if heard.keys() == {0, 1}:
            threading.Thread(target=grow).start()

    def grow():
        time.sleep(3)
        early.extend(tmp_path.glob("started-2"))
        cluster.add_node()

    heard, ended, early, notices = {}, {}, [], []
    monkeypatch.chdir(tmp_path)
    with RayLauncher(Placement(address=cluster.address, device="cpu")) as launcher:
        monkeypatch.setenv("SET_LATE", "yes")
        drivers = [partial(driver, number) for number in range(3)]
        supervision = Supervision(tmp_path / "logs", notices.append)
        launcher.side_by_side(drivers, receive, ended.__setitem__, supervision)
        here = ray.get_runtime_context().get_node_id()
    assert notices == [Notice("Running 3 trials on Ray Tune, 2 at a time.")]
    assert (early, heard) == ([], dict.fromkeys(range(3), f"{here} {tmp_path} yes"))
    assert (ended[0], ended[2]) == (None, None)
    assert "Its driver ended unexpectedly" in str(ended[1])
