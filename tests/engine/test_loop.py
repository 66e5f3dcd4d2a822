"""A GPU's results are read one step late. These tests make the CPU's just as late."""

import signal

import pytest

import isotrain
from isotrain import StoppedError
from isotrain.engine.step_logger import StepLogger
from tests.support.runs import before_the_job, interrupted_at


@pytest.fixture(autouse=True)
def one_step_late(monkeypatch):
    monkeypatch.setattr(
        "isotrain.commands.train_worker.StepLogger",
        lambda *arguments, **_: StepLogger(*arguments, steps_in_flight=1),
    )


@pytest.mark.parametrize(("save_steps", "last_step"), [(None, 4), (1, 3), (3, 3)])
def test_a_stop_request_is_not_lost_in_a_save(train, monkeypatch, save_steps, last_step):
    before_the_job(monkeypatch, interrupted_at(2, lambda _: signal.raise_signal(signal.SIGTERM)))
    with pytest.raises(StoppedError, match=f"after step {last_step}, which is saved"):
        isotrain.train(**train.options("classification", max_steps=8, save_steps=save_steps))


def test_a_save_by_time_is_not_lost_in_an_evaluation(train, tiny):
    options = {"eval_data": tiny.data("classification", 1), "eval_steps": 1, "max_steps": 3}
    run = train("classification", **options, save_minutes=1e-9, keep_checkpoints=3)
    assert run.saved_steps == [1, 2, 3]
