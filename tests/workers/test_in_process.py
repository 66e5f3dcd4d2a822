import os

import pytest
import torch

from isotrain.config.layout import Placement
from isotrain.errors import InputError, WorkerError
from isotrain.workers.base import Supervision
from isotrain.workers.launchers import open_launcher
from isotrain.workers.machine import torch_threads, usable_cores
from tests.workers import jobs


@pytest.mark.parametrize("asked", [None, 3])
def test_the_job_runs_here_with_its_threads_which_are_then_restored(tmp_path, asked):
    def job(worker):
        worker.emit(worker.stop_requested())
        return os.getpid(), torch.get_num_threads(), torch.distributed.is_initialized()

    events = []
    with torch_threads(1), open_launcher(Placement(threads_per_worker=asked)) as launcher:
        result = launcher.run(job, Supervision(tmp_path, events.append))
        assert torch.get_num_threads() == 1
    assert result == (os.getpid(), asked or usable_cores(), False)
    assert events == [False]


def test_exceptions_look_as_they_would_from_another_process(tmp_path):
    with open_launcher(Placement()) as launcher:
        with pytest.raises(InputError, match=r"^no such column$"):
            launcher.run(jobs.refuse, Supervision(tmp_path))
        with pytest.raises(WorkerError, match="ValueError: row 7 is bad") as raised:
            launcher.run(jobs.last_worker_raises, Supervision(tmp_path))
    assert isinstance(raised.value.__cause__, ValueError)


def test_a_map_streams_in_order_and_loads_once(tmp_path):
    with open_launcher(Placement()) as launcher:
        loads = jobs.check_streams_in_order(
            lambda items: launcher.map(jobs.load_squarer, items, tmp_path), count=5, most_ahead=1
        )
    assert len(loads) == 1
