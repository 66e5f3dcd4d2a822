import pytest
import torch

from isotrain.engine.order import RowOrder
from isotrain.engine.step import PendingResult, StopSaveRequest
from isotrain.engine.step_logger import StepLogger
from isotrain.errors import DivergedError


def result(step, loss=1.0, stop=0.0):
    return PendingResult(step, 0.1, 5, torch.tensor([2.0, loss, stop, 0.0]))


def test_a_host_that_runs_ahead_reads_each_step_once_and_one_step_late():
    events = []
    logger = StepLogger(RowOrder(8, 2, 0), None, events.append, steps_in_flight=1)
    assert logger.add(result(1, stop=2.0)) == StopSaveRequest()
    assert not events
    assert logger.add(result(2)) == StopSaveRequest(stop=True)
    assert logger.flush() == StopSaveRequest()
    assert [(e.record["step"], e.record["epoch"]) for e in events] == [(1, 0.25), (2, 0.5)]


def test_flushing_before_a_save_finds_a_bad_step_that_is_still_in_flight():
    logger = StepLogger(RowOrder(8, 2, 0), None, print, steps_in_flight=1)
    logger.add(result(1, loss=float("nan")))
    with pytest.raises(DivergedError, match="at step 1"):
        logger.flush()
