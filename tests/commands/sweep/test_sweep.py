"""Sweeps on this machine."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import mse_loss

import isotrain
from isotrain import InputError, StoppedError
from isotrain.commands import train_worker
from isotrain.runs import lock
from isotrain.runs.storage import Folder
from tests.support import s3, tokenising
from tests.support.runs import (
    Run,
    before_the_job,
    flags,
    interrupted_at,
    invoke,
    start,
    wait_until,
)
from tests.support.tiny import make_rows, write_rows
from tests.support.trackers import in_tensorboard

RATES = [0.0, 0.02, 0.3, 0.1]


def outcome(result):
    return [(t.settings, t.status, t.step, t.score) for t in result.trials]


def runs(result):
    return {trial.settings["learning_rate"]: Run(trial.output_dir) for trial in result.trials}


def starts(result):
    return {rate: len(run.record["layouts"]) for rate, run in runs(result).items()}


def test_trials_equal_plain_runs_and_are_ranked_by_their_loss(sweep, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(tokenising.RECORD, str(record := tmp_path / "record"))
    result = sweep(RATES[:3])
    assert tokenising.processes(record, "tokenised") == [os.getpid()] * 2  # Training and held out.

    plain = {
        rate: isotrain.train(**recipe | {"learning_rate": rate, "output_dir": tmp_path / str(rate)})
        for rate in RATES[:3]
    }
    losses = sorted((run.metrics["eval_loss"], rate) for rate, run in plain.items())
    assert outcome(result) == [({"learning_rate": r}, "finished", 8, loss) for loss, r in losses]
    for rate, run in runs(result).items():
        assert run.model_bytes == Run(plain[rate].output_dir).model_bytes
    assert result.best == str(tmp_path / "sweep" / f"learning_rate={losses[0][1]}")
    assert (result.metric, result.higher_is_better, result.warnings) == ("eval_loss", False, [])
    assert all(run.folder.name in Path(result.report).read_text() for run in runs(result).values())

    wider = sweep(RATES)
    assert starts(wider) == dict.fromkeys(RATES, 1)
    assert [t for t in wider.trials if t.settings["learning_rate"] != 0.1] == result.trials
    with pytest.raises(InputError, match="--max-steps was 8, now 9"):
        sweep(RATES, max_steps=9)


def test_a_best_metric_ranks_each_trials_best_step_in_its_own_direction(sweep):
    result = sweep([0.0, 0.02], best_metric="eval_accuracy", optimizer="adamw", max_steps=30)
    best = [max(Run(trial.output_dir).column("eval_accuracy")) for trial in result.trials]
    assert [trial.score for trial in result.trials] == best
    assert best[0] > best[1]


def test_trials_without_a_score_come_last_and_only_failed_ones_run_again(
    sweep, recipe, monkeypatch
):
    def job(self, worker, real=train_worker.TrainingJob.__call__):
        if self.record.recipe.learning_rate == 0.3:
            raise ValueError("no luck")
        return real(self, worker)

    with monkeypatch.context() as patch:
        patch.setattr(train_worker.TrainingJob, "__call__", job)
        result = sweep([0.3, 1e30, 0.1])
    assert [(t.status, t.score is None) for t in result.trials] == [
        ("finished", False),
        ("diverged", True),
        ("failed", True),
    ]
    assert result.trials[1].reason.startswith("Training diverged at step")
    assert result.trials[2].reason == "ValueError: no luck"

    before = runs(result)[1e30].record["invocation"]
    again = sweep([0.3, 1e30, 0.1])
    assert [trial.status for trial in again.trials] == ["finished", "finished", "diverged"]
    assert runs(again)[1e30].record["invocation"] == before
    assert "Its sweep skips it" in invoke("status", recipe["output_dir"]).stdout

    shown = invoke("sweep", *flags(recipe), "--try", "learning-rate=1e30")
    assert (shown.exit_code, "diverged" in shown.stdout) == (1, True)
    assert "No trial finished with a score" in shown.stderr


def test_the_command_prints_a_table_or_json_and_needs_no_ray(recipe, monkeypatch):
    for name in ["ray", *(name for name in sys.modules if name.startswith("isotrain.workers.ray"))]:
        monkeypatch.setitem(sys.modules, name, None)
    words = ["sweep", *flags(recipe | {"max_steps": 2}), "--try", "learning_rate=0,0.1"]
    lines = invoke(*words).stdout.splitlines()
    result = json.loads(invoke(*words, "--json").stdout)
    assert lines[0].split()[:3] == ["rank", "learning_rate", "eval_loss"]
    for rank, trial in enumerate(result["trials"], 1):
        figures = [str(rank), str(trial["settings"]["learning_rate"]), f"{trial['score']:.4f}"]
        assert lines[rank].split()[:3] == figures
    assert lines[-1] == f"The best run is in {result['best']}"
    assert json.loads((recipe["output_dir"] / "sweep.json").read_text())["result"] == result


def test_halving_stops_the_trials_that_the_logs_of_whole_runs_show_to_be_poor(sweep, tmp_path):
    whole = runs(sweep(RATES, output_dir=tmp_path / "whole"))
    losses = {rate: run.column("eval_loss") for rate, run in whole.items()}
    first = sorted(RATES, key=lambda rate: losses[rate][0])
    second = sorted(first[:2], key=lambda rate: losses[rate][1])

    result = sweep(RATES, stop_poor_trials=True)
    expected = [(second[0], 8), (second[1], 4), (first[2], 2), (first[3], 2)]
    assert outcome(result) == [
        ({"learning_rate": r}, "finished" if s == 8 else "stopped early", s, losses[r][s // 2 - 1])
        for r, s in expected
    ]
    for rate, step in expected[1:]:
        run = runs(result)[rate]
        assert (run.record["status"], run.saved_steps[-1], run.steps[-1]) == ("stopped", step, step)
    assert Run(result.best).model_bytes == whole[second[0]].model_bytes

    before = starts(result)
    assert sweep(RATES, stop_poor_trials=True) == result
    # With more trials, more would have survived. Those that were stopped still stay so.
    wider = sweep([*RATES, 1e-9], stop_poor_trials=True)
    assert before.items() < starts(wider).items()
    for rate, run in runs(sweep(RATES, stop_poor_trials=False)).items():
        assert run.model_bytes == whole[rate].model_bytes


def test_trackers_get_the_trials_that_ended_before_the_sweep_was_run_again(sweep):
    options = {"stop_poor_trials": True, "max_steps": 4}
    before = sweep(RATES[:2], **options)
    assert sweep(RATES[:2], **options, report_to="tensorboard") == before
    assert [trial.status for trial in before.trials] == ["finished", "stopped early"]
    for run in runs(before).values():
        in_tensorboard(run).assert_matches(run)


def test_halving_without_an_evaluation_on_the_way_stops_nothing_and_says_so(sweep, capsys):
    result = sweep(RATES[:2], stop_poor_trials=True, eval_steps=None, max_steps=3)
    assert [trial.status for trial in result.trials] == ["finished"] * 2
    assert "none was stopped early. Set --eval-steps" in capsys.readouterr().err


@pytest.mark.parametrize("step", [2, 8], ids=["at a round's step", "at the last step"])
def test_ctrl_c_ends_the_sweep_and_the_same_call_goes_on(sweep, tmp_path, monkeypatch, step):
    options = {"stop_poor_trials": step == 2}
    with monkeypatch.context() as patch:
        before_the_job(patch, interrupted_at(step, lambda _: signal.raise_signal(signal.SIGINT)))
        with pytest.raises(StoppedError, match="sweep was stopped"):
            sweep(RATES[:2], **options)
    assert [path.parent.name for path in tmp_path.glob("sweep/*/run.json")] == ["learning_rate=0.0"]
    unbroken = sweep(RATES[:2], output_dir=tmp_path / "unbroken", **options)
    assert outcome(sweep(RATES[:2], **options)) == outcome(unbroken)


@pytest.mark.parametrize(
    ("task", "tried", "options", "warning"),
    [
        ("classification", {"seed": [0, 1]}, {"eval_fraction": 0.3}, "different held-out rows"),
        ("classification", {"seed": [0, 1]}, {}, None),
        ("classification", {"max_length": [4, 40]}, {}, None),
        ("causal-lm", {"max_length": [5, 11]}, {}, "measured over tokens"),
        ("embedding", {"similarity_scale": [5, 20]}, {}, "--best-metric recall_at_1"),
        ("embedding", {"similarity_scale": [5, 20]}, {"best_metric": "mrr"}, None),
    ],
)
def test_scores_that_cant_be_compared_get_a_warning_and_stop_no_trial(
    tiny, tmp_path, task, tried, options, warning
):
    held_out = {} if "eval_fraction" in options else {"eval_data": tiny.data(task, 12, seed=1)}
    given = tiny.recipe(task) | held_out | options | dict.fromkeys(tried)
    given |= {"max_steps": 2, "eval_steps": 1, "stop_poor_trials": bool(warning)}
    result = isotrain.sweep(try_=tried, output_dir=tmp_path / "sweep", **given)
    assert [warning in each for each in result.warnings] == [True] * bool(warning)
    assert (warning or "Ranked by") in Path(result.report).read_text()
    assert [trial.status for trial in result.trials] == ["finished"] * 2


@pytest.mark.parametrize(
    ("tried", "options", "message"),
    [
        ([0.1, 0.001], {"min_learning_rate": 0.01}, "learning_rate=0.001: --min-learning-rate"),
        ({"text_column": ["text", "nope"]}, {}, "trial with text_column=nope"),
        ([0.1], {"best_metric": "rmse"}, "--best-metric can't be 'rmse'"),
        ([0.1], {"eval_data": None, "eval_steps": None}, "ranks its trials on held-out rows"),
        ([0.1], {"workers": "1:2", "launcher": "ray"}, "none is elastic"),
    ],
)
def test_a_mistake_in_any_trial_is_found_before_one_trains(sweep, recipe, tried, options, message):
    with pytest.raises(InputError, match=message):
        sweep(tried, **options)
    assert not recipe["output_dir"].exists()


def test_held_out_rows_that_change_during_a_sweep_get_a_warning(sweep, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", make_rows("classification", 12, seed=1))
    others = make_rows("classification", 9, seed=2)
    before_the_job(monkeypatch, interrupted_at(1, lambda _: write_rows(rows, others)))
    (warning,) = sweep(RATES[:2], eval_data=rows, max_steps=1).warnings
    assert "changed while the sweep ran" in warning


def test_a_folder_that_is_in_use_or_holds_something_else_is_refused(sweep, recipe, tmp_path):
    result, folder = sweep([0.1], max_steps=1), Folder.at(recipe["output_dir"])
    with lock.hold(folder, print, print), pytest.raises(InputError, match="is using"):
        sweep([0.1], max_steps=1)
    with pytest.raises(InputError, match="holds a single run"):
        sweep([0.1], output_dir=result.best)
    with pytest.raises(InputError, match="Nothing was changed"):
        sweep([0.1], output_dir=tmp_path)
    folder.write("sweep.json", b"{")
    with pytest.raises(InputError, match=r"sweep\.json is damaged"):
        sweep([0.1], max_steps=1)


def test_a_model_of_your_own_is_swept_and_an_undefined_score_ranks_last(tmp_path):
    inputs = torch.linspace(-1, 1, 16)[:, None]
    rows = torch.utils.data.TensorDataset(inputs, 2 * inputs)

    def loss(model, batch):
        answers = model(batch[0])
        total = mse_loss(answers, batch[1], reduction="sum")
        undefined = not model.training and bool(model.weight.abs() > 20)
        return total * (math.nan if undefined else 1), len(answers)

    result = isotrain.sweep(
        try_={"learning_rate": [50, 0.001, 0.1]},
        model=lambda: torch.nn.Linear(1, 1),
        loss=loss,
        train_data=rows,
        eval_data=rows,
        max_steps=1,
        output_dir=tmp_path / "sweep",
    )
    assert [trial.settings["learning_rate"] for trial in result.trials] == [0.1, 0.001, 50]
    assert (result.trials[2].score, result.trials[2].reason) == (
        None,
        "Its eval_loss is not a number.",
    )


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_same_table(sweep, recipe, tmp_path):
    options = {"max_steps": 40, "eval_steps": 10, "save_steps": 3, "stop_poor_trials": True}
    grid = f"learning_rate={','.join(map(str, RATES))}"
    watched = Run(recipe["output_dir"] / "learning_rate=0.3")
    with start("sweep", *flags(recipe | options), "--try", grid) as process:
        wait_until(lambda: watched.saved_steps, process)
        process.kill()
    resumed = sweep(RATES, **options)
    unbroken = sweep(RATES, output_dir=tmp_path / "unbroken", **options)
    assert outcome(resumed) == outcome(unbroken)
    assert Run(resumed.best).model_bytes == Run(unbroken.best).model_bytes
    assert starts(resumed)[0.0] == starts(unbroken)[0.0]


@pytest.mark.full
@pytest.mark.slow
def test_a_sweep_on_an_object_store(sweep, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    options = {"stop_poor_trials": True}
    with s3.bucket() as url:
        result = sweep(RATES[:2], output_dir=f"{url}/sweep", **options)
        assert sweep(RATES[:2], output_dir=f"{url}/sweep/", **options) == result
        assert Folder.at(f"{url}/sweep").has("report.html")
        assert isotrain.predict(result.best, text="w1 w5")["prediction"]
    assert outcome(result) == outcome(sweep(RATES[:2], **options))
