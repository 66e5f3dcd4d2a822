"""What MLflow, W&B and TensorBoard hold after a run that was stopped, killed or made again."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import isotrain
from isotrain.config.commands import Bookkeeping
from isotrain.runs.storage import Folder
from tests.support import s3, servers
from tests.support.network import NetworkGuard, listening_sockets, process_tree
from tests.support.runs import (
    Run,
    before_the_job,
    flags,
    interrupted_at,
    invoke,
    killed_once_at,
    start,
    wait_until,
)
from tests.support.tiny import make_rows
from tests.support.trackers import in_tensorboard, in_wandb

ALL = "mlflow,wandb,tensorboard"
EVALUATING = {"max_steps": 6, "eval_fraction": 0.2, "eval_steps": 2}


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("none", None),
        (["none"], None),
        ([], None),
        ("wandb", ("wandb",)),
        ("mlflow, WandB", ("mlflow", "wandb")),
        (["wandb", "tensorboard", "wandb"], ("wandb", "tensorboard")),
    ],
)
def test_report_to_takes_none_one_or_several(given, names):
    assert Bookkeeping(report_to=given).report_to == names


@pytest.mark.parametrize("given", ["comet", "all", "none,wandb"])
def test_an_unknown_tracker_is_refused_with_the_choices(train, given):
    with pytest.raises(isotrain.InputError, match="mlflow, tensorboard, wandb, or only none"):
        train("classification", report_to=given)


@pytest.mark.parametrize("name", ["mlflow", "wandb", "tensorboard"])
def test_a_missing_library_is_refused_before_training(train, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    options = train.options("classification")
    result = invoke("train", *flags(options), "--report-to", name, "--report-to", "tensorboard")
    assert result.exit_code == 2
    assert f'pip install ".[{name}]"' in result.stderr
    assert not options["output_dir"].exists()


def test_a_run_stopped_before_an_evaluation_goes_on_in_the_same_tracker_runs(
    train, stores, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("WANDB_PROJECT", "support")
    monkeypatch.setenv("WANDB_RUN_ID", "the-users-own")
    secret, rows = "s3cr3t-value", make_rows("classification", 40)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with servers.guarded_files(tmp_path, {secret}) as host:
        options = EVALUATING | {"train_data": f"http://{host}/rows.jsonl?token={secret}"}
        options |= {"report_to": ALL, "output_dir": tmp_path / "tickets", "quiet": False}
        run = Run(options["output_dir"])
        with monkeypatch.context() as patch:
            before_the_job(patch, interrupted_at(4, lambda _: signal.raise_signal(signal.SIGINT)))
            with pytest.raises(isotrain.StoppedError):
                train("classification", **options)
        stopped = stores.assert_each_has(run)
        assert [each.state for each in stopped] == ["KILLED", 255]
        assert (run.steps[-1], stopped[0].steps("eval/loss")) == (4, [2])
        train("classification", **options)

    mlflow, wandb = stores.assert_each_has(run)
    assert mlflow.steps("eval/loss") == [2, 4, 6]
    assert [mlflow.id, wandb.id] == [each.id for each in stopped]
    assert (mlflow.name, mlflow.state) == ("tickets", "FINISHED")
    assert (wandb.name, wandb.state, wandb.project) == ("tickets", 0, "support")
    assert wandb.id != "the-users-own"
    accuracy, rate = run.column("eval_accuracy")[-1], run.record["recipe"]["learning_rate"]
    assert mlflow.metrics["final/eval_accuracy"] == [(6, accuracy)]
    assert (wandb.final["final/step"], wandb.final["final/eval_accuracy"]) == (6, accuracy)
    assert float(mlflow.parameters["learning_rate"]) == wandb.parameters["learning_rate"] == rate
    for stored in (mlflow, wandb):
        assert stored.parameters["train_data"] == f"http://{host}/rows.jsonl?token=***"
    files = filter(os.path.isfile, [*tmp_path.rglob("*"), stores.database])
    assert not [file for file in files if secret.encode() in file.read_bytes()]
    said = capsys.readouterr().err
    assert f"the run tickets ({mlflow.id}) at sqlite:///{stores.database}" in said
    assert f"the metrics go to {run.folder}/wandb/offline-run-" in said
    assert "failed" not in said
    assert not [each for each in psutil.Process().children() if "trackers" in str(each.cmdline())]


@pytest.mark.slow
def test_steps_that_a_killed_run_takes_again_appear_once_and_nothing_leaves_the_machine(
    train, stores, tmp_path
):
    options = train.options("classification", 0.1, **EVALUATING, report_to=ALL)
    options |= {"max_steps": 60, "eval_steps": 3, "save_steps": 2, "keep_checkpoints": 60}
    run, guard = Run(options["output_dir"]), NetworkGuard(tmp_path)
    # With these, MLflow would switch its usage reports off by itself.
    hints = ("PYTEST_CURRENT_TEST", "CI", "GITHUB_ACTIONS", "DO_NOT_TRACK")
    plain = {name: value for name, value in guard.environment().items() if name not in hints}

    def has_every_step():
        logs = list(run.folder.glob("wandb/offline-run-*"))
        try:
            return logs and [each.steps()[:8] for each in stores.mlflow()] == [run.steps[:8]]
        except Exception:  # MLflow is still creating its tables.
            return False

    with start("train", *flags(options | {"workers": 2}), env=plain) as driver:
        wait_until(lambda: len(run.steps) >= 9, driver)
        workers = [p for p in process_tree(driver.pid) if "fork_server" in str(p.cmdline())]
        for worker in workers:
            worker.suspend()
        wait_until(has_every_step, driver)
        processes, sockets = process_tree(driver.pid), listening_sockets(driver.pid)
        driver.kill()
        for worker in workers:
            worker.kill()
        driver.communicate()
    alive = psutil.wait_procs(processes, timeout=30)[1]
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert (guard.attempts(), [each for each in sockets if "wandb" in each[0]]) == ([], [])
    [before] = stores.mlflow()
    assert before.state == "KILLED"

    for step in run.saved_steps[1:]:  # As if it had been killed long after a checkpoint.
        shutil.rmtree(run.checkpoint(step))
    train("classification", 0.1, **options)
    mlflow, _ = stores.assert_each_has(run)
    assert (mlflow.id, mlflow.steps()) == (before.id, [*range(1, 61)])


@pytest.mark.full
def test_steps_that_a_restart_takes_again_appear_once(tiny, stores, tmp_path, monkeypatch):
    options = tiny.recipe("classification") | EVALUATING | {"save_steps": 2, "max_steps": 7}
    options |= {
        "output_dir": tmp_path / "run",
        "report_to": ALL,
        "max_failures": 1,
        "eval_steps": 1,
    }
    before_the_job(monkeypatch, killed_once_at(6, tmp_path / "killed"))
    isotrain.train(**options)
    run = Run(options["output_dir"])
    assert len(run.record["layouts"]) == 2
    assert stores.assert_each_has(run)[0].steps() == [*range(1, 8)]


@pytest.mark.slow
def test_a_finished_run_is_sent_afterwards_and_only_once(train, stores, tmp_path):
    options = EVALUATING | {"output_dir": tmp_path / "run"}
    train("classification", **options, report_to="none")
    assert not (tmp_path / "run" / "tracking.json").exists()
    for _ in range(2):
        run = train("classification", **options, report_to=ALL)
        mlflow, wandb = stores.assert_each_has(run)
        assert (mlflow.state, wandb.state, mlflow.steps("final/loss")) == ("FINISHED", 0, [6])


def test_a_replaced_or_remade_run_and_a_branch_each_get_their_own_tracker_run(
    train, tmp_path, monkeypatch
):
    def fail(_):
        raise ZeroDivisionError

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    options = {"report_to": "wandb", "output_dir": tmp_path / "run", "max_steps": 2}
    with monkeypatch.context() as patch:
        before_the_job(patch, interrupted_at(2, fail))
        with pytest.raises((ZeroDivisionError, isotrain.RunError)):
            train("classification", **options, seed=5)
    train("classification", **options)
    shutil.rmtree(tmp_path / "run")
    run = train("classification", **options)
    branch = {"output_dir": tmp_path / "branch", "branch_from": run.folder, "max_steps": 3}
    train("classification", **options | branch)
    found = in_wandb(tmp_path)
    assert len({each.id for each in found}) == 4
    assert sorted((each.name, each.state, each.steps()) for each in found) == [
        ("branch", 0, [3]),
        ("run", 0, [1, 2]),
        ("run", 0, [1, 2]),
        ("run", 1, [1]),
    ]


@pytest.mark.full
def test_each_trial_of_a_sweep_gets_its_own_tracker_runs(train, stores):
    options = train.options("classification", **EVALUATING, report_to=ALL)
    isotrain.sweep(**options, try_={"seed": [1, 2]})
    runs = [Run(path.parent) for path in options["output_dir"].glob("*/run.json")]
    by_name = {stored.name: stored for stored in stores.mlflow()}
    assert len(runs) == len(by_name) == 2
    for run in runs:
        for stored in (by_name[run.folder.name], *in_wandb(run.folder)):
            stored.assert_matches(run)
            assert int(stored.parameters["seed"]) == run.record["recipe"]["seed"]


USERS_OWN_RUNS = """
import json, sys
import isotrain, mlflow, wandb

with mlflow.start_run(run_name="mine") as mine, wandb.init(name="mine", dir=".") as own:
    isotrain.train(**json.loads(sys.argv[1]))
    assert (mlflow.active_run(), wandb.run) == (mine, own)
    mlflow.log_metric("mine", 1)
    own.log({"mine": 1})
"""


@pytest.mark.full
def test_a_users_own_runs_in_the_same_process_are_left_alone(train, stores, tmp_path):
    options = train.options("classification", **EVALUATING, report_to=ALL)
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    quiet |= {"WANDB__DISABLE_STATS": "true", "WANDB__DISABLE_MACHINE_INFO": "true"}
    quiet |= {"WANDB__DISABLE_META": "true", "KUBERNETES_SERVICE_HOST": ""}
    command = [sys.executable, "-c", USERS_OWN_RUNS, json.dumps(options, default=str)]
    subprocess.run(command, env=os.environ | quiet, check=True)
    run = Run(options["output_dir"])
    for mine, ours in (stores.mlflow(), [*in_wandb(tmp_path), *in_wandb(run.folder)]):
        assert [name for name in mine.metrics if not name.startswith("_")] == ["mine"]
        ours.assert_matches(run)


@pytest.mark.full
def test_mlflow_takes_a_folder_as_its_store_and_any_name_for_a_source(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "mlruns"))
    rows = make_rows("classification", 12)
    held_out = {"a (new) set/../é?": rows, "plain": rows}
    train("classification", max_steps=2, eval_data=held_out, report_to="mlflow")
    [metrics] = tmp_path.glob("mlruns/*/*/metrics")
    assert len((metrics / "train" / "loss").read_text().splitlines()) == 2
    assert (metrics / "eval" / "a _new_ set_.._é__loss").exists()


@pytest.mark.slow
def test_mlflow_takes_a_folder_that_exists_and_has_no_experiment(train, tmp_path, monkeypatch):
    (tmp_path / "store").mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "file:./store")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    train("classification", max_steps=2, report_to="mlflow")
    [losses] = tmp_path.glob("store/*/*/metrics/train/loss")
    assert len(losses.read_text().splitlines()) == 2


def test_the_event_file_reaches_a_file_system_that_only_this_process_has(train, tmp_path):
    url = f"memory://{tmp_path.name}"
    train("classification", **EVALUATING, report_to="tensorboard", output_dir=url)
    run = Run(Folder.at(url).download(tmp_path / "copy"))
    Folder.at(f"{url}/tensorboard").download(run.folder / "tensorboard")
    in_tensorboard(run).assert_matches(run)


@pytest.mark.full
def test_a_run_at_a_url_gets_its_event_file_and_keeps_its_id(train, tmp_path):
    with s3.bucket() as bucket:
        options = train.options("classification", **EVALUATING, report_to="tensorboard,wandb")
        for _ in range(2):
            isotrain.train(**options | {"output_dir": f"{bucket}/run"})
        run = Run(Folder.at(f"{bucket}/run").download(tmp_path / "copy"))
        Folder.at(f"{bucket}/run/tensorboard").download(run.folder / "tensorboard")
    [wandb] = in_wandb(tmp_path)
    for stored in (wandb, in_tensorboard(run)):
        stored.assert_matches(run)
