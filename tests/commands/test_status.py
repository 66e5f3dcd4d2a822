"""`isotrain status` says how far a run is, and its command resumes the run."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import isotrain
from isotrain.runs import lock
from isotrain.runs.storage import Folder
from tests.support import s3
from tests.support.runs import (
    Run,
    before_the_job,
    flags,
    interrupted_at,
    invoke,
    rewind,
    start,
    wait_until,
)
from tests.support.shell import paste
from tests.support.tiny import make_rows, write_rows
from tests.workloads.custom import cases

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHORT = {"max_steps": 4, "save_steps": 2, "keep_checkpoints": 5}


def status(*folders):
    runs = json.loads(invoke("status", *folders, "--json").stdout)["runs"]
    return runs[0] if len(runs) == 1 else runs


def edit(folder, **changes):
    Folder.at(folder).write_json("run.json", Run(folder).record | changes)


def assert_resumes(run, step=2):
    """Paste the command that the terminal shows into a shell, in the current directory."""
    expected = run.model_bytes
    command = status(rewind(run, step).folder)["resume_command"]
    assert f"\n  {command}\n" in invoke("status", run.folder).stdout
    paste(command)
    assert run.model_bytes == expected
    assert run.record["layouts"][-1]["first_step"] == step + 1
    return command


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "old") / "run"


def test_a_finished_and_a_dead_run_show_their_steps_time_and_best(train):
    run = train("classification", eval_fraction=0.2, eval_steps=1, **SHORT)
    losses, found = run.column("eval_loss"), status(run.folder)
    best = {"metric": "eval_loss", "value": min(losses), "step": losses.index(min(losses)) + 1}
    wanted = {"state": "finished", "step": 4, "total_steps": 4, "seconds_left": 0, "best": best}
    assert wanted.items() <= found.items()
    assert found["metrics"] == run.lines[-1]

    lines = [line | {"seconds": 10.0 * line["step"]} for line in run.lines if "loss" in line]
    write_rows(rewind(run, 2).folder / "metrics.jsonl", lines[:3])
    found = status(run.folder)
    # Steps 3 and 4 are left, as step 3 was not saved.
    wanted = {"state": "dead", "step": 3, "checkpoint_step": 2, "seconds_left": 40}
    assert wanted.items() <= found.items()
    assert "0:40" in invoke("status", run.folder).stdout
    with lock.hold(Folder.at(run.folder), print, print):
        assert {"state": "running", "seconds_left": 20}.items() <= status(run.folder).items()


def test_an_early_stopped_run_is_finished_at_its_best_step(train):
    stopping = {"best_metric": "accuracy", "early_stopping": 1, "eval_steps": 1}
    run = train("classification", eval_fraction=0.2, learning_rate=0, **stopping)
    found = status(run.folder)
    assert (found["state"], found["step"], found["seconds_left"]) == ("finished", 2, 0)
    value = run.column("eval_accuracy")[0]
    assert found["best"] == {"metric": "eval_accuracy", "value": value, "step": 1}
    assert "--early-stopping" in found["notes"][0]
    assert "already finished" in paste(found["resume_command"])


def test_the_best_value_is_shown_before_its_checkpoint_is_saved(train):
    run = train("classification", eval_fraction=0.2, best_metric="accuracy", max_steps=2)
    later = [{"step": step, "eval_accuracy": value} for step, value in ((3, 1.5), (4, 0.0))]
    write_rows(rewind(run, 2).folder / "metrics.jsonl", run.lines + later)
    assert status(run.folder)["best"] == {"metric": "eval_accuracy", "value": 1.5, "step": 3}
    edit(run.folder, higher_is_better=None)  # As in an older run.
    assert status(run.folder)["best"]["step"] == 2


def test_the_command_resumes_from_another_directory_without_the_config(tiny, tmp_path, monkeypatch):
    home = tmp_path / "it's $(touch x) [a] `b`"
    (home / "rows").mkdir(parents=True)
    monkeypatch.chdir(home)
    for name in ("rows/a.jsonl", "rows/b.jsonl", "-held out.jsonl"):
        write_rows(Path(name), make_rows("classification", 20, seed=len(name)))
    options = tiny.recipe("classification", 0.1) | SHORT | {"model": str(tiny.model("bert", 0.1))}
    options |= {"train_data": "rows/*.jsonl", "eval_data": {"held": "-held out.jsonl"}}
    options |= {"output_dir": "my run", "max_failures": 0, "encoding": "utf-8", "eval_steps": 3}
    Path("config.yaml").write_text(yaml.safe_dump(options))
    isotrain.train("config.yaml")
    Path("config.yaml").unlink()
    monkeypatch.chdir(tmp_path)
    run = Run(home / "my run")
    before = run.record["start"]["options"]
    assert_resumes(run)
    assert run.record["start"]["options"] == before
    assert {"keep_checkpoints": 5, "eval_steps": 3, "device": "cpu"}.items() <= before.items()
    assert not Path("x").exists()


def test_what_no_flag_can_carry_is_piped_in(train, tmp_path):
    names = ("a\n\x1b[31m\x7f.jsonl", "bé\\n.jsonl")
    files = [write_rows(tmp_path / name, make_rows("sft", 9, len(name))) for name in names]
    run = train("sft", train_data=files, add_tokens=["<a,b>"], chat_template="plain", **SHORT)
    assert assert_resumes(run).isprintable()


def test_a_branch_of_a_mixture_resumes_after_its_parent_has_gone(train, tiny):
    mix = {str(tiny.data("causal-lm", 37, seed)): seed + 0.1 for seed in (1, 2)}
    parent = train("causal-lm", train_data=None, mix=mix, **SHORT | {"max_steps": 2})
    folder = parent.folder.with_name("branch")
    isotrain.train(branch_from=parent, max_steps=6, save_steps=2, output_dir=folder, device="cpu")
    shutil.rmtree(parent.folder)
    assert_resumes(Run(folder), 4)
    assert "starts after step 2" in status(folder)["notes"][0]


def test_sources_that_are_called_by_their_paths_keep_their_names(train, tmp_path, monkeypatch):
    (home := tmp_path / "my data").mkdir()
    monkeypatch.chdir(home)
    for seed, name in enumerate("ab"):
        Path(name).mkdir()
        write_rows(Path(name, "rows.jsonl"), make_rows("classification", 20, seed))
    options = {"mix": {"a/rows.jsonl": 1, "b/rows.jsonl": 2}, "train_data": None}
    options |= {"eval_fraction": 0.2, "best_metric": "a/rows.jsonl_loss", "eval_steps": 2}
    run = train("classification", **options, **SHORT)
    monkeypatch.chdir(tmp_path)
    command = status(rewind(run, 2).folder)["resume_command"]
    directory, _, rest = command.removeprefix("(cd ").removesuffix(")").partition(" && ")
    monkeypatch.chdir(*shlex.split(directory))
    paste(rest)
    assert len(run.column("eval_a/rows.jsonl_loss")) == 2


def test_a_run_of_the_first_release_resumes(old_run, monkeypatch):
    monkeypatch.chdir(old_run.parent)
    found = status("run")
    assert (found["state"], found["checkpoint_step"], found["total_steps"]) == ("dead", 3, 6)
    assert "base is a relative path" in found["notes"][-1]
    paste(found["resume_command"])
    expected = Run("finished").column("loss")
    assert Run("run").column("loss") == pytest.approx(expected, abs=1e-4)
    assert [use["first_step"] for use in Run("run").record["layouts"]] == [1, 4]


def test_a_run_that_failed_before_step_1_says_why_and_hides_secrets(train, monkeypatch):
    def fail(_):
        raise OSError("no \x1b[2J way to https://ann:open-sesame@example.org/x")

    options = train.options("classification", **SHORT)
    with monkeypatch.context() as patch:
        before_the_job(patch, interrupted_at(1, fail))
        with pytest.raises(Exception, match="way to"):
            isotrain.train(**options)
    run = Run(options["output_dir"])
    found, shown = status(run.folder), invoke("status", run.folder).stdout
    wanted = {"state": "failed", "step": 0, "checkpoint_step": None, "seconds_left": None}
    assert wanted.items() <= found.items()
    assert "way to https://***@example.org/x" in shown
    assert "\x1b" not in shown
    assert "sesame" not in json.dumps(run.record)
    paste(found["resume_command"])
    assert (run.record["status"], run.record["failure"]) == ("finished", None)


def test_a_diverged_run_is_not_offered_for_a_resume(train):
    options = train.options("classification", **SHORT, learning_rate=1e30)
    with pytest.raises(isotrain.RunError, match="diverged"):
        isotrain.train(**options)
    found, shown = status(options["output_dir"]), invoke("status", options["output_dir"]).stdout
    assert {"state": "failed", "diverged": True, "seconds_left": None}.items() <= found.items()
    assert "Resume it" not in shown
    assert f"Its command was:\n  {found['resume_command']}\nA resume would diverge again" in shown


def test_python_objects_and_launches_have_no_command(train, tmp_path):
    rows = train("classification", train_data=make_rows("classification", 9), max_steps=1)
    own = {"model": cases.fixed_tagger, "loss": cases.tagging_loss, "collate": cases.pad}
    isotrain.train(**own, train_data=cases.sequences(5), output_dir=tmp_path / "own")
    isotrain.launch(lambda: None, output_dir=tmp_path / "launch")
    found = status(rows.folder, tmp_path / "own", tmp_path / "launch")
    assert [each["state"] for each in found] == ["finished", "finished", "ended"]
    assert [each["resume_command"] for each in found] == [None] * 3
    for each, reason in zip(found, ("list from Python", "your own code", "launch"), strict=True):
        assert reason in each["notes"][0]
        assert "no shell command resumes it" in each["notes"][0]


def test_an_edited_record_cant_add_a_flag_or_show_a_credential(old_run):
    trust, record = {"trust_remote_code": True}, Run(old_run).record
    data = {"train_data": "https://ann:open-sesame@example.org/a.csv", "model": "x; touch y"}
    edit(
        old_run,
        recipe=record["recipe"] | trust | data | {"prompt_column": "--trust-remote-code"},
        defaulted=[name for name in record["defaulted"] if name != "prompt_column"],
        fingerprints=record["fingerprints"] | {"code": "abc"},
        reading=trust,
        start={"options": trust | {"runtime_env": "***"}, "path_lists": trust},
    )
    found = status(old_run)
    words = shlex.split(found["resume_command"])
    assert "--trust-remote-code" not in words
    assert {"x; touch y", "https://***@example.org/a.csv"} <= set(words)
    notes = " ".join(found["notes"])
    for needed in ("*** in --train-data", "--runtime-env", "add --trust-remote-code"):
        assert needed in notes


def test_a_folder_of_runs_is_listed_and_a_bad_one_hides_no_other(old_run, tmp_path):
    sweep = tmp_path / "all" / "sweep"
    for name in ("a=1", "a=2", "a=3", "a=4"):
        shutil.copytree(old_run, sweep / name)
    stopped = {"trials": {"a=2": {"a": 2}}, "stopped_early": {"a=2": {"fingerprint": ""}}}
    (sweep / "sweep.json").write_text(json.dumps(stopped))
    edit(sweep / "a=2", status="stopped")
    (sweep / "a=3" / "run.json").write_text("{")
    (sweep / "a=4" / "metrics.jsonl").write_text('{"loss": 1}\n')
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    found = status(sweep.parent, tmp_path / "missing")
    assert [each["state"] for each in found] == ["dead", "stopped", None, None, None]
    assert "stopped it early" in found[1]["notes"][0]
    shown = invoke("status", sweep, tmp_path / "missing")
    assert shown.exit_code == 2
    assert [line.split()[1] for line in shown.stdout.splitlines()[:3]] == [
        "State",
        "dead",
        "stopped",
    ]
    assert (shown.stderr.count("damaged"), shown.stderr.count("holds no run")) == (2, 1)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    with lock.hold(Folder.at(sweep), print, print):
        assert "not among the trials" in status(sweep / "a=1")["notes"][0]
        stopped["trials"]["a=1"] = {"a": 1}
        (sweep / "sweep.json").write_text(json.dumps(stopped))
        assert "sweep is running" in status(sweep / "a=1")["notes"][0]


def test_errors_about_a_dead_run_dont_say_to_wait(old_run, tmp_path):
    with pytest.raises(isotrain.InputError, match=r"no model yet. The run died.*isotrain status"):
        isotrain.predict(old_run, text="w1")
    shutil.rmtree(old_run / "checkpoints")
    with pytest.raises(isotrain.InputError, match="The run died"):
        isotrain.export(old_run, tmp_path / "out")
    waits = pytest.raises(isotrain.InputError, match="still training")
    with lock.hold(Folder.at(old_run), print, print), waits:
        isotrain.export(old_run, tmp_path / "out")


def test_status_imports_no_heavy_library():
    program = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "isotrain",
        "status",
        FIXTURES / "format-2",
    ]
    ended = subprocess.run(program, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in ended.stderr.splitlines()}
    assert "isotrain.commands.status" in imported
    assert not imported & {"torch", "transformers", "pyarrow", "numpy"}


@pytest.mark.slow
def test_a_real_run_is_running_until_it_is_killed(train):
    options = train.options("classification", max_steps=100_000, save_steps=2)
    run = Run(options["output_dir"])
    with start("train", *flags(options), "--quiet") as driver:
        try:
            wait_until(lambda: run.saved_steps, driver)
            found = status(run.folder)
        finally:
            driver.kill()
    assert (found["state"], found["seconds_left"] > 0) == ("running", True)
    assert (status(run.folder)["state"], run.record["status"]) == ("dead", "running")
    assert status(run.folder)["step"] == run.steps[-1]


@pytest.mark.slow
def test_a_run_on_a_store_is_listed_and_resumes(old_run, monkeypatch):
    monkeypatch.chdir(old_run.parent)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    with s3.bucket() as url:
        Folder.at(f"{url}/runs/a").upload(old_run)
        found = status(url + "/runs")
        assert (found["run"], found["state"]) == (f"{url}/runs/a", "dead")
        paste(found["resume_command"])
        assert status(f"{url}/runs/a")["state"] == "finished"
        assert Folder.at(f"{url}/runs/a/model").has("README.md")
