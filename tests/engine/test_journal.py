import pytest
import torch

from isotrain.engine.journal import Journal
from isotrain.engine.order import RowOrder
from isotrain.engine.step import PendingOutcome, StopSaveRequest
from isotrain.errors import DivergedError


def outcome(step, loss=1.0, stop=0.0):
    return PendingOutcome(step, 0.1, 5, torch.tensor([2.0, loss, stop, 0.0]))


def test_a_host_that_runs_ahead_reads_each_step_once_and_one_step_late():
    events = []
    journal = Journal(RowOrder(8, 2, 0), None, events.append, steps_in_flight=1)
    assert journal.add(outcome(1, stop=2.0)) == StopSaveRequest()
    assert not events
    assert journal.add(outcome(2)) == StopSaveRequest(stop=True)
    assert journal.settle() == StopSaveRequest()
    assert [(e.record["step"], e.record["epoch"]) for e in events] == [(1, 0.25), (2, 0.5)]


def test_settling_before_a_save_finds_a_bad_step_that_is_still_in_flight():
    journal = Journal(RowOrder(8, 2, 0), None, print, steps_in_flight=1)
    journal.add(outcome(1, loss=float("nan")))
    with pytest.raises(DivergedError, match="at step 1"):
        journal.settle()
