import math

import pytest

from isotrain.events import Activity, Evaluated, Notice, StepFinished, TrainingStarted
from isotrain.progress import watching
from isotrain.progress.formatting import strict_json


def finished(step, **changes):
    record = {"step": step, "loss": 0.5, "tokens": 100, "tokens_seen": 100 * step, "seconds": 2.0}
    return StepFinished(record | changes)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_and_the_plain_lines_print_the_same_messages(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    with watching(quiet=False) as emit:
        emit(Activity("Reading", 5))
        emit(Notice("A \x1b[2J label"))
        emit(TrainingStarted(completed_steps=0, total_steps=2, workers=2, threads_per_worker=1))
        emit(finished(1))
        emit(Evaluated(1, {"loss": 0.25}))
    printed = capsys.readouterr().err
    assert "A \\x1b[2J label" in printed
    assert "Training on 2 workers with 1 thread each." in printed
    assert "Step 1/2" in printed
    assert "loss 0.5000, 50 tokens/s, 0:02 left, 100 tokens seen" in printed
    assert "Evaluation at step 1: loss 0.2500" in printed


def test_json_has_null_for_numbers_that_are_not_finite():
    value = {"a": math.inf, "b": [math.nan, -math.inf, 0.1, "NaN"]}
    assert strict_json(value) == '{"a": null, "b": [null, null, 0.1, "NaN"]}'


def shown(capsys, started, steps):
    with watching(quiet=False) as emit:
        for event in (started, *steps):
            emit(event)
    return capsys.readouterr().err.splitlines()[1:]


def test_a_run_that_begins_late_gets_a_line_for_each_tenth_of_its_own_steps(capsys):
    lines = shown(capsys, TrainingStarted(9980, 10_000, 1, 1), map(finished, range(9981, 10_001)))
    assert len(lines) == 10
    assert lines[0] == "Step 9982/10000: loss 0.5000, 50 tokens/s, 0:36 left, 998K tokens seen"
    assert lines[-1].endswith("0:00 left, 1M tokens seen")


@pytest.mark.parametrize(
    ("count", "text"),
    [(999, "999"), (1_536_000, "1.54M"), (999_600_000, "1B"), (15 * 10**12, "15T")],
)
def test_tokens_seen_are_rounded_to_three_digits(capsys, count, text):
    (line,) = shown(capsys, TrainingStarted(0, 1, 1, 1), [finished(1, tokens_seen=count)])
    assert line.endswith(f", {text} tokens seen")


def test_the_share_of_the_peak_counts_each_step_by_its_time(capsys):
    steps = [finished(1, mfu=0.6, seconds=1.0), finished(2, mfu=0.2, seconds=3.0)]
    (line,) = shown(capsys, TrainingStarted(0, 20, 1, 1), steps)
    assert "50 tokens/s, 30.0% of peak, " in line


def test_rows_are_not_called_tokens(capsys):
    (line,) = shown(capsys, TrainingStarted(0, 1, 1, 1, unit="row"), [finished(1)])
    assert line.endswith("50 rows/s, 0:00 left, 100 rows seen")
