"""`isotrain.launch` in this process and on local workers."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import isotrain
from isotrain.errors import InputError, WorkerError, WorkerLostError
from tests.user_loop import programs

pytestmark = pytest.mark.usefixtures("pooled_workers")


def count(epochs, **options):
    datasets = {"train": programs.ROWS}
    return isotrain.launch(programs.count_epochs, epochs, datasets=datasets, **options)


@pytest.mark.parametrize("workers", [1, 2])
def test_reports_checkpoints_and_shares_come_back_and_a_rerun_resumes(workers, tmp_path, capsys):
    options = {"workers": workers, "output_dir": tmp_path, "keep_checkpoints": 2}
    programs.check_result(vars(count(2, **options)), workers=workers, first=0, epochs=2)
    assert capsys.readouterr().out == "done on rank 0\n"
    programs.check_result(vars(count(3, **options)), workers=workers, first=2, epochs=3)
    programs.check_result(vars(count(3, **options)), workers=workers, first=3, epochs=3)
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["checkpoint-000002", "checkpoint-000003"]


def test_without_an_output_dir_each_launch_starts_afresh():
    for _ in range(2):
        programs.check_result(vars(count(1)), workers=1, first=0, epochs=1)


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, capsys):
    damaged = Path(count(2, output_dir=tmp_path).checkpoint)
    (damaged / "rank-0" / "epoch").write_text("")
    result = count(2, output_dir=tmp_path)
    assert result.value["first"] == 1
    assert [report["epoch"] for report in result.history] == [0, 0, 1, 1]
    assert f"Skipping the checkpoint {damaged}" in capsys.readouterr().err


def test_checkpoints_behind_a_url_are_downloaded_to_resume(tmp_path):
    url = f"memory://{tmp_path.name}"
    count(1, output_dir=url, keep_checkpoints=1)
    result = count(2, output_dir=url, keep_checkpoints=1)
    assert result.value["first"] == 1
    assert result.checkpoint == f"{url}/checkpoints/checkpoint-000002"


def test_one_worker_leaves_this_process_as_it_was():
    def use_accelerate():
        from accelerate import Accelerator

        accelerator = Accelerator()
        accelerator.end_training()
        isotrain.current_worker().report({"processes": accelerator.num_processes})

    import accelerate  # noqa: F401 - importing it sets variables.

    before = dict(os.environ), dist.is_initialized(), torch.get_num_threads()
    assert isotrain.launch(use_accelerate).metrics == {"processes": 1}
    assert (dict(os.environ), dist.is_initialized(), torch.get_num_threads()) == before


def test_accelerate_sees_all_workers_in_one_launch_after_another():
    def gather_ranks():
        from accelerate import Accelerator

        accelerator = Accelerator()
        ranks = accelerator.gather(torch.tensor([accelerator.process_index])).tolist()
        accelerator.end_training()
        return ranks

    assert [isotrain.launch(gather_ranks, workers=2).value for _ in range(2)] == [[0, 1]] * 2


def test_files_of_one_name_that_differ_between_workers_are_named(capsys):
    def save_rank():
        worker = isotrain.current_worker()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_text(str(worker.rank))
            worker.report({}, folder)

    assert Path(isotrain.launch(save_rank, workers=2).checkpoint, "state").read_text() == "0"
    assert "reported different files called state" in capsys.readouterr().err


def test_a_file_is_read_as_rows(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"x": 1, "text": "a"}\n{"x": 2, "text": "b"}\n')
    [batch] = isotrain.launch(
        lambda: list(isotrain.current_worker().batches("rows", 8)),
        datasets={"rows": tmp_path / "rows.jsonl"},
    ).value
    assert (batch["x"].tolist(), batch["text"]) == ([1, 2], ["a", "b"])


def test_outside_launch_the_caller_is_a_lone_worker(capsys):
    worker = isotrain.current_worker()
    worker.report({"loss": torch.tensor(0.5)})
    assert (worker.rank, worker.world_size, worker.latest_checkpoint()) == (0, 1, None)
    assert capsys.readouterr().err == "Reported: loss 0.5\n"
    with pytest.raises(InputError, match=r"not started by isotrain\.launch"):
        worker.dataset("train")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda worker: worker.report(0.5), "takes a dict"),
        (lambda worker: worker.report({"model": object()}), "'model' holds a"),
        (lambda worker: worker.report({}, "no-such-folder"), "is not a folder"),
        (lambda worker: worker.dataset("trian"), "Did you mean 'train'"),
        (lambda worker: worker.batches("train", 0), "batch_size can't be 0"),
        (lambda worker: list(worker.batches("train", 2)), r"train\['ids'\] can't be stacked"),
        (lambda worker: isotrain.launch(print), "can't be called from a function"),
    ],
)
def test_a_mistake_in_the_function_is_named(use, message):
    ragged = {"train": [{"ids": [1]}, {"ids": [1, 2]}]}
    with pytest.raises(InputError, match=message):
        isotrain.launch(lambda: use(isotrain.current_worker()), datasets=ragged)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (None, {}, "takes a function first"),
        (print, {"worker": 2}, "Did you mean 'workers'"),
        (print, {"datasets": [1]}, "must be a dict by name"),
        (print, {"datasets": {"train": {"x": [1]}}}, "is a dict, and not rows"),
    ],
)
def test_a_mistake_in_the_call_is_named(function, options, message):
    with pytest.raises(InputError, match=message):
        isotrain.launch(function, **options)


def test_reporting_on_one_worker_only_is_an_error_and_not_a_hang():
    def report_on_rank_0():
        worker = isotrain.current_worker()
        if worker.rank == 0:
            worker.report({"loss": 1})

    with pytest.raises(InputError, match="Call report on every worker"):
        isotrain.launch(report_on_rank_0, workers=2)


@pytest.mark.full
def test_the_users_traceback_comes_back_and_not_a_peers():
    with pytest.raises(WorkerError, match=r"(?s)Worker 1 failed.*ValueError: row 7 is bad$"):
        isotrain.launch(programs.fail_on_the_last_worker, workers=2, max_failures=3)


@pytest.mark.full
def test_a_killed_worker_goes_on_from_the_checkpoint_only_when_allowed(tmp_path):
    def die_after_each_new_epoch():
        worker = isotrain.current_worker()
        for epochs in (1, 2):
            if programs.count_epochs(epochs)["first"] < epochs and worker.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
        return programs.count_epochs(3)

    options = {"datasets": {"train": programs.ROWS}, "workers": 2, "output_dir": tmp_path}
    with pytest.raises(WorkerLostError, match="Launch again with output_dir"):
        isotrain.launch(die_after_each_new_epoch, **options)
    result = isotrain.launch(die_after_each_new_epoch, max_failures=1, **options)
    programs.check_result(vars(result), workers=2, first=2, epochs=3)
