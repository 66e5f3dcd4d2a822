import math

import pytest

from isotrain.events import Activity, Evaluated, Notice, StepFinished, TrainingStarted
from isotrain.progress import watching
from isotrain.progress.formatting import strict_json


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_and_the_plain_lines_print_the_same_messages(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    with watching(quiet=False) as emit:
        emit(Activity("Reading", 5))
        emit(Notice("A \x1b[2J label"))
        emit(TrainingStarted(completed_steps=0, total_steps=2, workers=2, threads_per_worker=1))
        emit(StepFinished({"step": 1, "loss": 0.5, "tokens": 100, "seconds": 2.0}))
        emit(Evaluated(1, {"loss": 0.25}))
    printed = capsys.readouterr().err
    assert "A \\x1b[2J label" in printed
    assert "Training on 2 workers with 1 thread each." in printed
    assert "Step 1/2" in printed
    assert "loss 0.5000, 50 tokens/s, 0:02 left" in printed
    assert "Evaluation at step 1: loss 0.2500" in printed


def test_json_has_null_for_numbers_that_are_not_finite():
    value = {"a": math.inf, "b": [math.nan, -math.inf, 0.1, "NaN"]}
    assert strict_json(value) == '{"a": null, "b": [null, null, 0.1, "NaN"]}'
