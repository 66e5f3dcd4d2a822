"""Replaying under torchrun, on Ray, and beside a live run on S3."""

import json
import os
import signal
import subprocess

import fsspec
import pytest

import isotrain
from isotrain import InputError
from isotrain.commands.replay import worker
from isotrain.runs.storage import Folder
from tests.support import s3
from tests.support.network import loopback_torchrun
from tests.support.runs import before_the_job, interrupted_at, start, wait_until

pytestmark = pytest.mark.slow

EXACT = {"dropout": 0.3, "max_steps": 4, "save_steps": 2, "exact": True}


def test_a_run_on_s3_replays_while_it_trains(train, monkeypatch):
    found = []

    def replay_meanwhile(_worker):
        store = fsspec.filesystem("s3", use_listings_cache=False)
        wait_until(lambda: (Folder.at(run) / "checkpoints/step-2").has("manifest.json"))
        before = store.find(f"{run}/checkpoints", detail=True), Folder.at(run).read("run.json")
        done = start("replay", run, "--step", 2, "--json")
        found.append(json.loads(done.communicate()[0]))
        with pytest.raises(InputError, match="the log is written with each checkpoint"):
            isotrain.replay(run, 4)
        after = store.find(f"{run}/checkpoints", detail=True), Folder.at(run).read("run.json")
        assert after == before

    before_the_job(monkeypatch, interrupted_at(4, replay_meanwhile))
    with s3.bucket() as bucket:
        run = f"{bucket}/run"
        isotrain.train(**train.options("classification", **EXACT, output_dir=run))
        assert found[0]["verdict"] == "identical"
        result = isotrain.replay(run, 4)
        assert (result.verdict, result.first_step) == ("identical", 3)


@pytest.mark.full
def test_a_replay_starts_again_when_a_worker_freezes(train, tmp_path, monkeypatch, capsys):
    run, marker = train("classification", **EXACT), tmp_path / "frozen"

    def freeze(own):
        if own.rank == 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    def job(*arguments, real=worker.ReplayJob):
        replay = real(*arguments)

        def with_fault(own):
            with interrupted_at(4, freeze)(own):
                return replay(own)

        return with_fault

    monkeypatch.setattr(worker, "ReplayJob", job)
    result = isotrain.replay(run, 4, workers=2, stall_timeout=20, max_failures=1)
    assert result.verdict == "identical"
    assert "Starting again. Worker 1" in capsys.readouterr().err


@pytest.mark.full
def test_under_torchrun_one_process_prints(train, tmp_path):
    run = train("classification", **EXACT)
    command, variables = loopback_torchrun(2, tmp_path)
    command += ["-m", "isotrain", "replay", run.folder, "--step", "4", "--json"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["verdict"] == "identical"
    assert [row["loss"] for row in found["rows"]] == [r.loss for r in isotrain.replay(run, 4).rows]


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_ray_cluster_finds_the_same_rows(cluster, train, tmp_path, monkeypatch):
    run = train("causal-lm", **EXACT)
    expected = isotrain.replay(run, 4)
    # An empty cache, so that Ray Data tokenises.
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    result = isotrain.replay(run, 4, address=cluster.address, workers=2)
    assert (result.verdict, result.rows) == ("identical", expected.rows)
