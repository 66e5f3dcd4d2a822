"""Sweeps on Ray Tune: on a cluster of several nodes, and on one that isotrain starts."""

import json
import os
import signal

import pytest

from tests.support import tokenising
from tests.support.network import NetworkGuard, process_tree
from tests.support.runs import Run, assert_same_run, flags, start, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def assert_same_sweep(trials, others):
    assert [(t.settings, t.status, t.step) for t in trials] == [
        (t.settings, t.status, t.step) for t in others
    ]
    for trial, other in zip(trials, others, strict=True):
        within = 1e-5 if trial.status == "finished" else None
        assert_same_run(Run(trial.output_dir), Run(other.output_dir), within)


def test_trials_share_a_cluster_and_its_tokens_and_are_stopped_as_on_one_machine(
    cluster, sweep, tmp_path, monkeypatch, capfd
):
    rates, options, record = [0.0, 0.3], {"eval_steps": 4}, tmp_path / "record"
    alone = sweep(rates, output_dir=tmp_path / "alone", stop_poor_trials=True, **options)
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(tokenising.RECORD, str(record))
    counted = {
        "worker_process_setup_hook": "tests.support.tokenising.install",
        "env_vars": {tokenising.RECORD: str(record)},
    }
    capfd.readouterr()
    result = sweep(rates, address=cluster.address, runtime_env=counted, **options)
    printed, errors = capfd.readouterr()

    assert [trial.status for trial in result.trials] == ["finished", "stopped early"]
    assert_same_sweep(result.trials, alone.trials)
    assert {use["launcher"] for use in Run(result.best).record["layouts"]} == {"ray"}
    assert tokenising.processes(record, "tokenised") == [os.getpid()] * 2
    assert len(tokenising.processes(record, "hooked")) > 6
    assert printed == ""
    # Both had begun before either reached its first evaluation.
    assert errors.partition("Evaluation at step")[0].count(" examples with ") == 2


@pytest.mark.full
def test_trials_that_each_need_the_whole_cluster_take_turns(cluster, sweep, tmp_path, capsys):
    options = {"stop_poor_trials": False, "max_steps": 2}
    alone = sweep([1e30, 0.3], output_dir=tmp_path / "alone", **options)
    capsys.readouterr()
    result = sweep([1e30, 0.3], address=cluster.address, workers=2, **options)
    errors = capsys.readouterr().err
    assert [trial.status for trial in result.trials] == ["finished", "diverged"]
    assert_same_sweep(result.trials[:1], alone.trials[:1])
    assert [use["workers"] for use in Run(result.best).record["layouts"]] == [2]
    assert errors.index("Training diverged") < errors.index("learning_rate=0.3: ")


@pytest.mark.full
def test_ctrl_c_saves_the_trials_on_a_ray_that_sends_and_leaves_nothing(recipe, tmp_path):
    guard, home = NetworkGuard(tmp_path), tmp_path / "home"
    home.mkdir()
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "HF_HUB_OFF"))}
    variables = guard.environment(plain | {"HOME": str(home)})
    options = recipe | {"launcher": "ray", "max_steps": 10**6, "eval_steps": 10**5}
    run = Run(recipe["output_dir"] / "learning_rate=0.01")
    with start("sweep", *flags(options), "--try", "learning_rate=0.01", env=variables) as driver:
        try:
            wait_until(lambda: run.steps, driver, seconds=900)
            processes = process_tree(driver.pid)
        finally:
            driver.send_signal(signal.SIGINT)
        printed, errors = driver.communicate()
    assert (driver.returncode, printed) == (1, ""), errors
    assert "The sweep was stopped" in errors
    assert (run.record["status"], run.saved_steps) == ("stopped", run.steps[-1:])
    assert json.loads((run.folder.parent / "sweep.json").read_text())["stopped_early"] == {}
    assert (guard.attempts(), list(home.iterdir())) == ([], [])
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))
