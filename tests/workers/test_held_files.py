"""Deleting a cache during a run loses nothing."""

import os
import shutil
import signal
from contextlib import closing

import pytest

from isotrain.system.scratch import scratch_folder
from isotrain.workers.held_files import HeldFiles
from tests.support.runs import before_the_job, interrupted_at


def test_only_cached_files_are_written_back(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    held, folders = HeldFiles(), [tmp_path / name / "folder" for name in ("cache", "hub", "own")]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder.parent / "blob").write_text("content")
        os.utime(folder.parent / "blob", ns=(5, 7))
        (folder / "file").symlink_to("../blob")
        held.hold(folder)
        shutil.rmtree(folder.parent)
    held.restore()
    held.close()
    for folder in folders[:2]:
        assert (folder / "file").read_text() == "content"
        assert (folder / "file").stat().st_mtime_ns == 7
    assert not folders[2].exists()


def test_a_restored_scratch_folder_is_not_taken_for_an_abandoned_one(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    with scratch_folder() as folder, closing(HeldFiles()) as held:
        (folder / "file").write_text("content")
        held.hold(folder)
        shutil.rmtree(tmp_path / "cache")
        held.restore()
        os.utime(folder.parent, (0, 0))
        with scratch_folder():
            assert (folder / "file").read_text() == "content"


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, id="no worker lost"),
        pytest.param({"workers": 2, "max_failures": 1}, id="local", marks=pytest.mark.slow),
        pytest.param({"launcher": "ray", "max_failures": 1}, id="ray", marks=pytest.mark.full),
    ],
)
def test_a_run_outlives_its_cache(train, tmp_path, monkeypatch, layout):
    cache, marker = tmp_path / "cache", tmp_path / "deleted"
    monkeypatch.setenv("ISOTRAIN_CACHE", str(cache))
    # A model that is made from a checkpoint is in the cache too.
    base = train("classification", max_steps=1).checkpoint(1)
    options = {"model": base, "lora_rank": 2, "max_steps": 4, "save_steps": 2, "exact": True}
    unbroken = train("classification", **options)

    def delete(worker):
        if worker.rank == 0 and not marker.exists():
            marker.touch()
            shutil.rmtree(cache)
            if layout:
                os.kill(os.getpid(), signal.SIGKILL)

    before_the_job(monkeypatch, interrupted_at(4, delete))
    assert train("classification", **options, **layout).model_bytes == unbroken.model_bytes
    assert marker.exists()
