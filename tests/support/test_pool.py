import os
import random
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
import torch

from isotrain.config.layout import Placement
from isotrain.errors import StoppedError, WorkerLostError
from isotrain.workers import group
from isotrain.workers.base import Supervision
from isotrain.workers.launchers import open_launcher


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


def origin(worker):
    draws = random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()
    return group.gather((psutil.Process().ppid(), hash("text"), *draws))


def test_forked_workers_report_their_exit_and_start_as_unlike_as_fresh_ones(pool):
    def after_a_restart():
        with pytest.raises(WorkerLostError, match="exited with status 3"):
            pool.run(2, lambda worker: os._exit(3))
        return pool.run(2, origin)

    parents, hashes, *draws = zip(*after_a_restart(), *after_a_restart(), strict=True)
    assert os.getpid() not in parents
    assert hashes[0] != hashes[1]
    assert [len(set(values)) for values in draws] == [4, 4, 4]


@pytest.mark.slow
def test_a_job_reaches_its_own_tests_s3_server(pool):
    from tests.support import s3

    def endpoint(_):
        return fsspec.filesystem("s3").s3.meta.endpoint_url

    for _ in range(2):
        with s3.bucket():
            assert pool.run(1, endpoint) == os.environ["AWS_ENDPOINT_URL"]
