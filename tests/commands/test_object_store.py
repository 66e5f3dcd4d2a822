"""Runs and data behind an s3:// URL."""

import json
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import isotrain
from isotrain import InputError, RunError
from isotrain.runs import lock
from isotrain.runs.metrics import read_metrics
from isotrain.runs.storage import Folder
from tests.support import s3
from tests.support.runs import (
    before_the_job,
    flags,
    interrupted_at,
    start,
    wait_for_training,
    wait_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket():
    with s3.bucket() as url:
        yield url


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)


def test_after_losing_every_machine_the_run_resumes_from_s3_alone(
    bucket, train, tiny, tmp_path, monkeypatch
):
    options = train.options("classification", 0.3, max_steps=60, save_steps=10, workers=2)
    expected = train("classification", **options)
    data = f"{bucket}/rows.jsonl"
    fsspec.filesystem("s3").put_file(tiny.data("classification"), data)
    run = Folder.at(f"{bucket}/run")
    options |= {"train_data": data, "output_dir": run.url}

    with start("train", *flags(options)) as driver:
        wait_for_training(driver)
        wait_until(lambda: (run / "checkpoints/step-10").has("manifest.json"), driver)
        driver.kill()
    assert run.has(lock.LOCK)
    assert not (run / "model").names()

    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "another-machines-cache"))
    result = isotrain.train(**options)
    assert json.loads(run.read("run.json"))["layouts"][1]["first_step"] > 10
    assert (run / "model").read("model.safetensors") == expected.model_bytes
    assert [line["step"] for line in read_metrics(run)] == list(range(1, 61))
    assert (run / "checkpoints").names() == ["step-50", "step-60"]
    assert not run.has(lock.LOCK)

    answers = isotrain.predict(expected, data)
    assert isotrain.predict(result.output_dir, data) == answers
    assert isotrain.predict(f"{run}/checkpoints/step-60", data) == answers
    isotrain.predict(result.model_dir, data, output=f"{bucket}/answers.jsonl")
    assert list(map(json.loads, Folder.at(bucket).read("answers.jsonl").splitlines())) == answers


def test_a_live_runs_lock_keeps_another_out_and_tells_its_holder_if_it_is_taken(bucket):
    folder, lost = Folder.at(f"{bucket}/locked"), threading.Event()
    with lock.hold(folder, print, lost.set):
        with pytest.raises(InputError, match=r"Another run \(process \d+ on"):
            lock.hold(folder, print, print).__enter__()
        assert not lost.is_set()
        wait_until(lambda: folder.write_json(lock.LOCK, {"token": "other"}) or lost.wait(0.5))
    assert folder.has(lock.LOCK)


def test_a_bucket_that_is_not_there_is_a_mistake_and_is_not_created(bucket, train):
    with pytest.raises(InputError, match="s3://bukket/run"):
        train("classification", output_dir="s3://bukket/run")
    assert not fsspec.filesystem("s3").exists("bukket")


def test_a_run_that_has_lost_its_lock_changes_nothing_more(bucket, train, monkeypatch):
    run, records = Folder.at(f"{bucket}/taken"), []

    def take_over(worker):
        wait_until(lambda: (run / "checkpoints/step-2").has("manifest.json"))
        run.write_json(lock.LOCK, {"token": "other"})
        records.append(run.read("run.json"))

    before_the_job(monkeypatch, interrupted_at(4, take_over))
    with pytest.raises(RunError, match="no longer holds the lock"):
        train("classification", output_dir=run.url, max_steps=9, save_steps=2, keep_checkpoints=1)
    assert (run / "checkpoints").names() == ["step-2"]
    assert [run.read("run.json")] == records
    assert json.loads(run.read(lock.LOCK)) == {"token": "other"}


class StoreWithLogin(MemoryFileSystem):
    protocol = "login"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])


def test_the_password_of_the_output_url_is_neither_stored_nor_shown(train, capsys):
    fsspec.register_implementation("login", StoreWithLogin, clobber=True)
    url = "login://someone:model-written-password@host/run"
    result = isotrain.train(**train.options("sft", output_dir=url, lora_rank=2, max_steps=2))
    store = fsspec.filesystem("memory")
    files = store.cat("/host/run", recursive=True, on_error="omit")
    assert {"run.json", "manifest.json", "report.html"} <= {f.rpartition("/")[2] for f in files}
    assert [name for name, content in files.items() if b"written-password" in content] == []
    assert "written-password" not in "".join(capsys.readouterr())
    assert result.output_dir == url
    store.rm("/host", recursive=True)
