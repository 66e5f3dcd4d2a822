"""A storage error is never taken for a missing or damaged file, which would be deleted."""

import errno
import os
import uuid
from contextlib import contextmanager
from unittest import mock

import pytest
from moto.s3.exceptions import S3ClientError
from moto.s3.responses import S3Response

from isotrain import RunError
from isotrain.runs import retrying
from isotrain.runs.checkpoints import MANIFEST, Checkpoints, EvaluationState
from isotrain.runs.metrics import METRICS, MetricsLog
from isotrain.runs.storage import Folder
from isotrain.user_loop import checkpoints as reported
from tests.support import s3


@pytest.fixture(scope="module")
def bucket():
    with s3.bucket() as url:
        yield url


@pytest.fixture
def folder(bucket):
    return Folder.at(f"{bucket}/{uuid.uuid4().hex}")


class ExpiredToken(S3ClientError):
    code = 403

    def __init__(self):
        super().__init__("ExpiredToken", "The token has expired.")


@contextmanager
def failing(name):
    """The server refuses to describe or send the objects whose keys end with `name`."""
    real = S3Response._key_response

    def respond(self, request, url, *others, **options):
        if request.method in ("HEAD", "GET") and url.partition("?")[0].endswith(name):
            raise ExpiredToken
        return real(self, request, url, *others, **options)

    with (
        mock.patch.object(S3Response, "_key_response", respond),
        pytest.raises(RunError, match=f"Can't read .*{name}: "),
    ):
        yield


def test_a_reported_checkpoint_survives_and_is_not_passed_over(folder, tmp_path):
    (tmp_path / "state").write_text("weights")
    checkpoints = reported.Checkpoints(folder, None, print)
    first = checkpoints.save(tmp_path, [])
    with failing(reported.MANIFEST):
        checkpoints.save(tmp_path, [])
    with failing("state"):
        checkpoints.newest()
    assert checkpoints.newest().folder == first
    assert first.read("state") == b"weights"


def test_pruning_keeps_a_checkpoint_whose_manifest_could_not_be_read(folder):
    checkpoints = Checkpoints(folder, "recipe")
    for step in (1, 2):
        checkpoints.commit(step, EvaluationState(), {}, {})
    with failing(f"step-1/{MANIFEST}"):
        checkpoints.prune(2, keep=2)
    assert checkpoints.open(1).step == 1


def test_the_metrics_are_not_emptied(folder):
    folder.write(METRICS, b'{"step": 1, "loss": 0.5}\n')
    with failing(METRICS):
        MetricsLog(folder, 1, 1)
    assert folder.read(METRICS) == b'{"step": 1, "loss": 0.5}\n'


def test_a_download_does_not_skip_a_file(folder, tmp_path):
    folder.write("config.json", b"{}")
    with failing("config.json"):
        folder.download(tmp_path)
    assert (folder.download(tmp_path) / "config.json").read_bytes() == b"{}"


def test_a_stale_network_mount_does_not_empty_the_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "PATIENCE_SECONDS", 0.01)
    (tmp_path / METRICS).write_text('{"step": 1, "loss": 0.5}\n')
    folder, stale = Folder.at(tmp_path), OSError(errno.ESTALE, os.strerror(errno.ESTALE))
    with pytest.raises(RunError, match=r"read .*Stale"), mock.patch("os.stat", side_effect=stale):
        MetricsLog(folder, 1, 1)
    assert "loss" in (tmp_path / METRICS).read_text()


def test_what_is_missing_is_still_reported_as_missing(folder, tmp_path):
    for place in (folder, Folder.at(tmp_path)):
        (place / "inner").write("file", b"")
        assert (place / "inner").has("file")
        assert not any(map(place.has, ["absent", "inner", "inner/file/below"]))
        assert (place / "absent").names() == []
