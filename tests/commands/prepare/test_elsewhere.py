"""On a Ray cluster and on S3, the corpus has the bytes that one local worker gives."""

import os
import subprocess
import time

import pytest
import ray.data

import isotrain
from isotrain import InputError
from isotrain.commands.prepare.reader import FileReader
from isotrain.commands.prepare.worker import Job
from isotrain.config.layout import Placement
from isotrain.workers.launchers import open_launcher
from tests.commands.prepare.cases import contents, reference, stream, texts, write
from tests.support import s3
from tests.support.runs import PROGRAM

pytestmark = pytest.mark.slow


def test_ray_tasks_read_the_files_and_write_the_shards(prepare, cluster, tmp_path, monkeypatch):
    data = tmp_path / "data"
    write(data / "large.jsonl.zst", texts(600))
    write(data / "small.jsonl", texts(50, seed=1))
    expected = contents(prepare(data))
    # Only the driver has these patches.
    monkeypatch.setattr(FileReader, "read", None)
    monkeypatch.setattr(Job, "_write_shard", None)
    assert contents(prepare(data, address=cluster.address, workers=None)) == expected


@pytest.mark.parametrize("on_ray", [False, True])
def test_items_run_at_once_and_report_as_they_go(request, tmp_path, pooled_workers, on_ray):
    """Neither item can end before the driver has heard from both. On Ray, one is then killed."""
    reports, heard, killed = [], tmp_path / "heard", tmp_path / "killed"

    def work(item, report):
        report(f"{item} began")
        while not heard.exists():
            time.sleep(0.02)
        if on_ray and item == "b" and not killed.exists():
            killed.touch()
            os._exit(1)
        report(f"{item} ended")

    def receive(report):
        reports.append(report)
        if {"a began", "b began"} <= {*reports}:
            heard.touch()

    address = request.getfixturevalue("cluster").address if on_ray else None
    with open_launcher(Placement(workers=2, address=address, device="cpu")) as launcher:
        launcher.spread(work, "abc", receive, tmp_path / "logs")
    assert set(reports) == {f"{item} {what}" for item in "abc" for what in ("began", "ended")}
    assert reports.count("b began") == 1 + on_ray


@pytest.mark.full
def test_a_ray_dataset_is_prepared_and_an_unshared_folder_is_refused(
    prepare, running_cluster, tiny
):
    running_cluster.resize(1)
    rows = texts(200)
    with isotrain.connect_ray(running_cluster.address):
        dataset = ray.data.from_items([{"text": text} for text in rows], override_num_blocks=3)
        corpus = prepare(dataset, launcher="ray", workers=2)
        with pytest.raises(InputError, match="folder that every node shares"):
            prepare(rows, launcher="ray", output="memory://unshared")
    assert stream(corpus) == reference(tiny.model("llama"), rows)


def test_workers_read_from_and_write_to_s3(prepare, tiny):
    with s3.bucket() as bucket:
        rows = texts(100)
        source = write(f"{bucket}/data/rows.jsonl.zst", rows)
        corpus = prepare(f"{bucket}/data", output=f"{bucket}/corpus", workers=2)
        assert stream(corpus) == reference(tiny.model("llama"), rows)
        assert contents(corpus) == contents(prepare(f"{bucket}/data"))
        prepare(source, output=corpus)
        assert not prepare.result.prepared


@pytest.mark.full
def test_a_ray_of_its_own_gives_the_same_tokens(tiny, tmp_path):
    path = write(tmp_path / "rows.jsonl", rows := texts(100))
    flags = ["--model", tiny.model("llama"), "--train-data", path, "--output", tmp_path / "out"]
    alone = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    subprocess.run([*PROGRAM, "prepare", *flags, "--launcher", "ray"], check=True, env=alone)
    assert stream(tmp_path / "out") == reference(tiny.model("llama"), rows)
