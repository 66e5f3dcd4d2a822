"""A crash, a damaged file or another layout doesn't change the model."""

import contextlib
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import isotrain
from isotrain import InputError, RunError, StoppedError
from isotrain.commands import supervising
from isotrain.commands.run_keeper import RunKeeper
from isotrain.config.registry import STRATEGIES
from isotrain.runs import lock
from isotrain.runs.storage import Folder
from tests.support.runs import (
    Run,
    assert_same_run,
    before_the_job,
    interrupted_at,
    largest_difference,
    rewind,
    wait_until,
)
from tests.support.tiny import make_rows, write_rows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def options(train, tiny):
    """Three epochs of 11 rows: nine steps, each saved."""
    return train.options(
        "classification",
        dropout=0.3,
        train_data=tiny.data("classification", 11),
        eval_data=tiny.data("classification", 5, seed=1),
        global_batch_size=4,
        epochs=3,
        optimizer="adamw",
        learning_rate=1e-3,
        max_grad_norm=1,
        save_steps=1,
        keep_checkpoints=9,
    )


def run_with(options, **changes):
    options = options | changes
    return Run(options["output_dir"], isotrain.train(**options))


def without_times(run):
    return [{name: v for name, v in line.items() if name != "seconds"} for line in run.lines]


def stopping_at(step, rank=0):
    """Asks one worker to stop once `step` has begun."""

    def change(worker):
        answers = (call >= step and worker.rank == rank for call in itertools.count())
        return mock.patch.object(worker, "stop_requested", side_effect=answers)

    return change


@pytest.mark.parametrize(
    ("workers", "strategy"),
    [(1, "ddp"), (3, "ddp")]
    + [pytest.param(2, strategy, marks=pytest.mark.full) for strategy in STRATEGIES],
)
def test_resuming_from_every_step_gives_identical_bytes(options, workers, strategy):
    options |= {"workers": workers, "strategy": strategy}
    run = run_with(options)
    expected = run.model_bytes, without_times(run)
    for step in range(9, -1, -1):
        rewind(run, step)
        run_with(options)
        assert (run.model_bytes, without_times(run)) == expected, step


@pytest.mark.slow
def test_one_run_passes_through_zero3_ddp_and_fsdp(options, tmp_path, monkeypatch):
    options |= {"save_steps": None, "eval_data": None}
    unbroken = run_with(options, output_dir=tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        before_the_job(patch, stopping_at(3))
        for layout in ({"workers": 2, "strategy": "zero3"}, {"workers": 1}):
            with pytest.raises(StoppedError, match="which is saved"):
                run_with(options, **layout)
    run = run_with(options, workers=3, strategy="fsdp")

    layouts = [(u["first_step"], u["workers"], u["strategy"]) for u in run.record["layouts"]]
    assert layouts == [(1, 2, "zero3"), (4, 1, "ddp"), (7, 3, "fsdp")]
    assert_same_run(run, unbroken, weights_within=None)
    (state, steps), (expected, expected_steps) = run.state(9), unbroken.state(9)
    assert steps == expected_steps
    assert set(steps.values()) == {9}
    assert state.keys() == expected.keys()
    for (name, part), values in expected.items():
        # A key's bias has a gradient of exactly zero, so Adam turns its rounding into steps.
        if not (name.endswith("key.bias") and part == "weight"):
            tolerance = {"weight": 1e-5, "exp_avg": 1e-6, "exp_avg_sq": 1e-8}[part]
            torch.testing.assert_close(state[name, part], values, atol=tolerance, rtol=0)


def test_saving_and_evaluating_more_often_changes_nothing(options, tmp_path):
    often = run_with(options, eval_steps=1)
    rarely = run_with(options, output_dir=tmp_path / "rarely", save_steps=None, eval_data=None)
    assert often.model_bytes == rarely.model_bytes
    assert rarely.saved_steps == [9]


def test_checkpoints_are_also_saved_by_time(options):
    assert len(run_with(options, save_steps=None, save_minutes=1e-9, workers=2).saved_steps) == 9


def test_a_finished_run_trains_nothing(options):
    run = run_with(options)
    written = {p: p.stat().st_mtime_ns for p in run.folder.rglob("*.*") if p.name != lock.LOCK}
    again = run_with(options, workers=2).result
    assert (again.trained, again.steps, again.metrics) == (False, 9, run.result.metrics)
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())

    expected = run.model_bytes
    shutil.rmtree(run.model)
    assert not run_with(options).result.trained
    assert run.model_bytes == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.5}, "--learning-rate was 0.001, now 0.5"),
        ({"global_batch_size": 5}, "--global-batch-size was 4, now 5"),
        ({"epochs": 4}, "--epochs was 3, now 4"),
        ({"seed": 1}, "--seed was 0, now 1"),
        ({"max_grad_norm": 0}, "--max-grad-norm was 1.0, now 0.0"),
        ({"eval_data": None}, r"--eval-data was \S+ \(content \w+\), now not set"),
    ],
)
def test_a_changed_recipe_is_refused_with_old_and_new_values(options, change, message):
    run = rewind(run_with(options), 4)
    before = run.record
    with pytest.raises(InputError, match=f"(?s){message}.*another --output-dir"):
        run_with(options | change)
    assert (run.record, run.saved_steps) == (before, [1, 2, 3, 4])


def test_held_out_rows_have_no_location_to_name_in_a_refusal(options):
    rewind(run_with(options), 4)
    with pytest.raises(InputError, match=r"--eval-data was .*, now derived \(content \w+\)"):
        run_with(options, eval_data=None, eval_fraction=0.3)


def test_changed_data_or_weights_are_refused_but_moved_ones_are_not(options, tiny, tmp_path):
    run = run_with(options)
    expected = run.model_bytes
    rewind(run, 4)
    rows = make_rows("classification", 11)
    edited = write_rows(tmp_path / "edited.jsonl", [rows[0] | {"text": "w9"}, *rows[1:]])
    with pytest.raises(InputError, match=r"--train-data was .*, now .*edited\.jsonl"):
        run_with(options, train_data=edited)
    with pytest.raises(InputError, match="--model was"):
        run_with(options, model=tiny.model("bert", 0.1))

    moved = tmp_path / "moved.csv"
    moved.write_text("Sentence;Class\n" + "".join(f"{r['text']};{r['label']}\n" for r in rows))
    model = shutil.copytree(options["model"], tmp_path / "moved-model")
    assert run_with(options, train_data=moved, model=model).model_bytes == expected


def test_a_resumed_run_keeps_the_defaults_that_it_started_with(options, monkeypatch):
    options |= {"learning_rate": None}
    run = run_with(options)
    expected = run.model_bytes
    rewind(run, 4)
    monkeypatch.setattr(
        "isotrain.workloads.text.preparation._learning_rate", lambda recipe, task: 0.5
    )
    assert run_with(options).model_bytes == expected


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [Path.unlink, flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-9])]
)
@pytest.mark.parametrize("file", [0, 1, -1])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(options, capsys, damage, file):
    run = run_with(options, workers=2)
    expected = run.model_bytes, without_times(run)
    damage(sorted(rewind(run, 5).checkpoint(5).iterdir())[file])
    run_with(options, workers=2)
    shown = capsys.readouterr().err
    assert f"{run.checkpoint(5)} is damaged" in shown
    assert "Resuming after step 4 of 9" in shown
    assert (run.model_bytes, without_times(run)) == expected


def test_an_interrupt_that_a_library_swallows_still_stops_the_run(options, monkeypatch):
    def swallow(*arguments, real=supervising.describe_plan):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(supervising, "describe_plan", swallow)
    with pytest.raises(StoppedError):
        isotrain.train(**options)
    assert len(Run(options["output_dir"]).steps) <= 1


def test_a_signal_saves_the_steps_taken_while_the_driver_records_the_layout(options, monkeypatch):
    run = Run(options["output_dir"])

    def slow_write(*arguments, real=RunKeeper.note_layout):
        wait_until(lambda: run.steps)
        signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(RunKeeper, "note_layout", slow_write)
    with pytest.raises(StoppedError, match="which is saved"):
        isotrain.train(**options | {"workers": 2, "epochs": 10**4})
    assert run.saved_steps[-1] == run.steps[-1]
    assert [use["workers"] for use in run.record["layouts"]] == [2]


def test_half_a_line_of_metrics_is_dropped(options):
    run = rewind(run_with(options), 4)
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "lo')
    assert run_with(options).steps == list(range(1, 10))


def test_a_stop_during_evaluation_loses_no_evaluation(options, tmp_path, monkeypatch):
    options |= {"eval_steps": 1, "workers": 2}
    expected = run_with(options, output_dir=tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(StoppedError, match="after step 1"):  # noqa: PT012
        before_the_job(patch, stopping_at(2, rank=1))
        run_with(options)
    run = Run(options["output_dir"])
    assert (run.record["status"], run.column("eval_loss")) == ("stopped", [])
    assert without_times(run_with(options)) == without_times(expected)


@pytest.mark.parametrize(("workers", "failing_rank"), [(1, 0), (2, 1)])
def test_a_failed_write_is_explained_and_spares_the_last_checkpoint(
    options, tmp_path, monkeypatch, workers, failing_rank
):
    def full_disk(worker):
        def fsync(descriptor, real=os.fsync):
            file = Path(f"/proc/self/fd/{descriptor}").readlink()
            if worker.rank == failing_rank and file.parent.name == "step-4":
                raise OSError(28, "No space left on device")
            return real(descriptor)

        return mock.patch("os.fsync", fsync)

    options |= {"workers": workers, "keep_checkpoints": 1, "save_steps": 2}
    with monkeypatch.context() as patch:
        before_the_job(patch, full_disk)
        with pytest.raises(RunError, match=r"step-4/\w+\.safetensors: No space left on device"):
            run_with(options)
    run = Run(options["output_dir"])
    assert (run.saved_steps, run.record["status"]) == ([2], "failed")
    assert not run.checkpoint(4).exists()
    expected = run_with(options, workers=1, output_dir=tmp_path / "unbroken")
    assert_same_run(run_with(options, workers=1), expected, weights_within=None)
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-9"]


def test_a_non_finite_loss_ends_the_run_and_is_never_saved(train):
    options = train.options("regression", learning_rate=1e4, save_steps=1, max_steps=30)
    with pytest.raises(RunError, match=r"diverged at step \d+.*--learning-rate"):
        run_with(options)
    run = Run(options["output_dir"])
    assert run.saved_steps[-1] == run.steps[-1]
    assert all(values.isfinite().all() for values in run.state(run.steps[-1])[0].values())
    assert not run.model.exists()


def test_a_run_that_saved_nothing_can_be_started_over_with_other_settings(train, capsys):
    options = train.options("regression", learning_rate=1e4, max_steps=30)
    with pytest.raises(RunError):
        run_with(options)
    assert run_with(options, learning_rate=0.01).steps == list(range(1, 31))
    assert "saved nothing, and is replaced" in capsys.readouterr().err


def test_two_runs_cannot_share_a_folder(options):
    with lock.hold(Folder.at(options["output_dir"]), print, print):
        with pytest.raises(InputError, match="Another run is using"):
            run_with(options)
        assert not (options["output_dir"] / "run.json").exists()


def test_early_stopping_exports_the_best_checkpoint_also_after_a_resume(options, tiny, tmp_path):
    wrong = [row | {"label": "mid"} for row in make_rows("classification", 12)[::3]]
    options |= {"eval_data": write_rows(tmp_path / "wrong.jsonl", wrong), "learning_rate": 0.01}
    options |= {"epochs": 20, "eval_steps": 2, "early_stopping": 3, "keep_checkpoints": 2}
    run = run_with(options)
    losses = run.column("eval_loss")
    best = 2 * (losses.index(min(losses)) + 1)
    assert (run.result.exported_step, run.result.steps) == (best, best + 6)
    assert run.saved_steps == [best, best + 5, best + 6]
    assert run.result.metrics["eval_loss"] == min(losses)
    assert isotrain.evaluate(run, options["eval_data"])["loss"] == pytest.approx(min(losses))

    expected = run.model_bytes, without_times(run)
    run_with(options, output_dir=rewind(run, best + 5))
    assert (run.model_bytes, without_times(run)) == expected


def test_a_damaged_best_checkpoint_is_named_and_the_last_is_exported(options, tmp_path, capsys):
    wrong = [row | {"label": "mid"} for row in make_rows("classification", 12)[::3]]
    options |= {"eval_data": write_rows(tmp_path / "wrong.jsonl", wrong), "learning_rate": 0.01}
    options |= {"epochs": 20, "eval_steps": 2, "early_stopping": 3, "keep_checkpoints": 2}
    run = run_with(options)
    best, last = run.result.exported_step, run.result.steps
    next(run.checkpoint(best).glob("*.safetensors")).write_bytes(b"damaged")
    again = run_with(options, output_dir=rewind(run, last - 1))
    assert again.result.exported_step == again.record["exported_step"] == last
    assert "That step was the best" in capsys.readouterr().err
    assert isotrain.evaluate(run, wrong)["loss"] == pytest.approx(run.column("eval_loss")[-1])


def test_the_best_metric_may_be_one_where_higher_is_better(options):
    run = run_with(options, best_metric="accuracy", eval_steps=1, learning_rate=0.02)
    scores = run.column("eval_accuracy")
    assert len(set(scores)) > 1
    assert run.result.exported_step == scores.index(max(scores)) + 1


def test_any_checkpoint_can_be_exported_evaluated_and_used_to_predict(options, tmp_path):
    options["model"] = shutil.copytree(options["model"], tmp_path / "base")
    run = run_with(options)
    shutil.rmtree(options["model"])

    scored = isotrain.evaluate(run.checkpoint(3), options["eval_data"])
    assert scored["loss"] == pytest.approx(run.column("eval_loss")[0], abs=1e-6)
    exported = isotrain.export(run.checkpoint(3), tmp_path / "third")
    assert isotrain.predict(exported, ["w1 w2"]) == isotrain.predict(run.checkpoint(3), ["w1 w2"])
    isotrain.export(run, tmp_path / "newest")
    assert (tmp_path / "newest" / "model.safetensors").read_bytes() == run.model_bytes
    with pytest.raises(InputError, match="not empty"):
        isotrain.export(run, tmp_path / "newest")
    with pytest.raises(InputError, match=r"no checkpoint .*step-10. The run has: step-1,"):
        isotrain.predict(run.checkpoint(10), ["w1"])
    with pytest.raises(InputError, match=r"no model yet.*step-6"):
        isotrain.predict(rewind(run, 6), ["w1"])


@pytest.mark.slow
def test_a_run_folder_holds_no_pickle(options):
    run = run_with(options, workers=2, strategy="zero2")
    card = run.folder / "model" / "README.md"
    kinds = {path.suffix for path in run.folder.rglob("*") if path.is_file() and path != card}
    assert kinds <= {".json", ".jsonl", ".safetensors", ".log", ".html", ""}


def test_a_newer_format_is_refused_and_left_alone(options):
    run = rewind(run_with(options), 4)
    (run.folder / "run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match=r"has format 3.*Upgrade"):
        run_with(options)
    assert run.saved_steps == [1, 2, 3, 4]


def test_a_worker_that_sees_other_storage_is_named_before_step_1(options, tmp_path, monkeypatch):
    def another_disk(worker):
        def read(folder, real=isotrain.runs.record.read_record):
            return real(Folder.at(tmp_path / "elsewhere") if worker.rank == 1 else folder)

        return mock.patch("isotrain.commands.train_worker.read_record", read)

    before_the_job(monkeypatch, another_disk)
    with pytest.raises(InputError, match=r"worker 1 on node \S+ doesn't see.*all nodes mount"):
        run_with(options, workers=2)
    assert Run(options["output_dir"]).steps == []


@pytest.mark.parametrize("layout", [{}, {"workers": 3, "strategy": "fsdp"}])
def test_a_checkpoint_of_format_1_still_resumes(
    tmp_path, monkeypatch, pooled_workers, capsys, layout
):
    """Never regenerate the fixture. If this fails, a stored run no longer opens."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    isotrain.train("recipe.yaml", threads_per_worker=1, device="cpu", **layout)
    assert capsys.readouterr().err.count("dropout draws other masks") == 1
    run, finished = Run("run"), Run("finished")
    assert [use["first_step"] for use in run.record["layouts"]] == [1, 4]
    assert_same_run(run, finished, weights_within=None)
    assert largest_difference(run.weights, finished.weights) < 1e-5
    manifests = [json.loads((run.checkpoint(n) / "manifest.json").read_text()) for n in (3, 6)]
    assert [each["format_version"] for each in (*manifests, run.record)] == [1, 2, 2]


def test_a_checkpoint_of_format_2_still_resumes(tmp_path, monkeypatch):
    """Two workers saved it, with the recipe of format 1's fixture. Never regenerate it."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    shutil.rmtree("run")
    shutil.copytree(FIXTURE.with_name("format-2") / "run", "run")
    isotrain.train("recipe.yaml", threads_per_worker=1, device="cpu")
    run, finished = Run("run"), Run("finished")
    assert [use["first_step"] for use in run.record["layouts"]] == [1, 4]
    assert largest_difference(run.weights, finished.weights) < 1e-5


def test_damage_to_a_checkpoint_of_format_1_is_still_found(tmp_path):
    run = Run(shutil.copytree(FIXTURE / "run", tmp_path / "run"))
    flip_a_bit(next(run.checkpoint(3).glob("*.safetensors")))
    with pytest.raises(InputError, match="doesn't match its checksum"):
        isotrain.export(run.checkpoint(3), tmp_path / "model")


def test_an_export_reads_the_weights_once_and_passes_over_damaged_ones(options, tmp_path, capsys):
    run, sizes = rewind(run_with(options), 4), []

    def read(folder, name, start, stop, real=Folder.read_exactly):
        sizes.append((stop - start) * (folder.name == "step-3" and start > 0))
        return real(folder, name, start, stop)

    (file,) = run.checkpoint(4).glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-20_000] + bytes(20_000))
    with mock.patch.object(Folder, "read_exactly", read):
        isotrain.export(run, tmp_path / "model")
    assert f"{run.checkpoint(4)} is damaged" in capsys.readouterr().err
    saved = {name: t for (name, part), t in run.state(3)[0].items() if part == "weight"}
    exported = {name: t.flatten() for name, t in Run(tmp_path).weights.items()}
    assert largest_difference(exported, saved) == 0
    assert sum(sizes) == sum(tensor.nbytes for tensor in saved.values())


def test_workers_whose_folder_another_run_has_taken_save_and_prune_nothing(options, monkeypatch):
    run = Run(options["output_dir"])

    def take_over(worker):
        wait_until(lambda: run.saved_steps == [2])
        Folder.at(run.folder).write_json("run.json", run.record | {"invocation": "another"})

    before_the_job(monkeypatch, interrupted_at(4, take_over))
    with pytest.raises(RunError, match="no longer holds the lock"):
        run_with(options, save_steps=2, keep_checkpoints=1)
    assert [path.name for path in run.folder.glob("checkpoints/*")] == ["step-2"]
