"""A storage error that may pass is retried, and any other is reported at once."""

import errno
import itertools
import math
import os
import random
import resource
import signal
import threading
import uuid
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from isotrain import RunError
from isotrain.runs import retrying, storage
from isotrain.runs import s3 as s3_client
from isotrain.runs.metrics import METRICS, MetricsLog, read_metrics
from isotrain.runs.publishing import publish
from isotrain.runs.storage import Folder
from isotrain.system import progress
from tests.support import s3

PART_BYTES = 5 << 20  # The least that S3 takes.
LARGE = random.Random(0).randbytes(2 * PART_BYTES + 1)


@pytest.fixture(scope="module")
def bucket():
    with s3.bucket() as url:
        yield url


@pytest.fixture
def folder(bucket, monkeypatch):
    monkeypatch.setattr(s3_client, "_PART_BYTES", PART_BYTES)
    return Folder.at(f"{bucket}/{uuid.uuid4().hex}")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The retries' clock moves only when they pause."""
    taken = []
    clock = mock.Mock(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(retrying, "time", clock)
    return taken


def use_everything(folder, tmp_path):
    folder.write("small", b"123")
    (tmp_path / "up").mkdir()
    (tmp_path / "up" / "large").write_bytes(LARGE)
    folder.upload(tmp_path / "up")
    assert folder.names() == ["large", "small"]
    assert (folder.read("small"), folder.read("small", 1, 2)) == (b"123", b"2")
    assert (folder.download(tmp_path / "down") / "large").read_bytes() == LARGE
    folder.remove("large")
    assert not folder.has("large")


def lose_the_answer(request, serve):
    serve()
    return s3.hang_up(request)


def reset(request, serve):
    request.input_stream.read(request.content_length or 0)
    return s3.hang_up(request)


FAULTS = {
    "throttled": lambda request, serve: s3.error(503, "SlowDown"),
    "internal": lambda request, serve: s3.error(500, "InternalError"),
    "reset": reset,
    "answer-lost": lose_the_answer,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_on_s3_every_kind_of_request_may_fail_once(folder, tmp_path, pauses, fault):
    tries = Counter()

    def handle(request, serve):
        kind = request.method, request.path, request.range and str(request.range)
        kind += tuple(sorted(request.args)), request.args.get("partNumber")
        tries[kind] += 1
        return FAULTS[fault](request, serve) if tries[kind] == 1 else serve()

    with s3.intercepted(handle):
        use_everything(folder, tmp_path)
    assert pauses
    if fault != "answer-lost":
        assert [count for kind, count in tries.items() if kind[-1]] == [2, 2, 2]


@pytest.mark.slow
def test_a_download_that_is_cut_short_is_fetched_again(folder):
    folder.write("file", b"123456")
    numbers = itertools.count()

    def handle(request, serve):
        answer = serve()
        if (number := next(numbers)) < 2:
            answer.data = b"12"
        if number == 1:  # The client's own check has caught the first.
            answer.headers.remove("x-amz-checksum-crc32")
        return answer

    with s3.intercepted(handle):
        assert folder.read_exactly("file", 0, 6) == b"123456"


@pytest.mark.slow
def test_an_upload_that_the_server_stops_reading_is_sent_again(folder, monkeypatch):
    monkeypatch.setattr(s3_client, "_SEND_SECONDS", 2)
    monkeypatch.setattr(s3_client, "_SLOWEST_BYTES_A_SECOND", math.inf)
    numbers, done = itertools.count(), threading.Event()

    def handle(request, serve):
        if next(numbers):
            return serve()
        done.wait()
        return s3.error(400, "RequestTimeout")

    with s3.intercepted(handle):
        folder.write("file", LARGE[:PART_BYTES])
        done.set()
    assert folder.read("file") == LARGE[:PART_BYTES]


def test_a_lasting_error_is_reported_after_two_minutes_and_only_one_layer_retries(folder, pauses):
    before = progress.current.count
    with (
        s3.intercepted(FAULTS["internal"]) as seen,
        pytest.raises(RunError, match=r"Can't read .*file: InternalError \(retried for 120 s\)"),
    ):
        folder.read("file", 0, 1)
    assert 120 <= sum(pauses) <= 135
    assert len(seen) == len(pauses) + 1 < 25
    assert progress.current.count - before >= len(pauses)


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (400, "SomethingNew")])
def test_a_refusal_is_reported_at_once(folder, status, code):
    with s3.intercepted(lambda *_: s3.error(status, code)) as seen:
        for action in (folder.names, lambda: folder.has("a"), lambda: folder.write("a", b"")):
            with pytest.raises(RunError, match=f"Can't (read|write) {folder}"):
                action()
    assert len([request for request, _ in seen if request.method == "PUT"]) == 1


def test_a_missing_bucket_is_not_an_empty_folder(bucket, pauses):
    folder = Folder.at("s3://no-such-bucket/run")
    for action in (folder.names, lambda: folder.has("run.json")):
        with pytest.raises(RunError, match="its bucket doesn't exist"):
            action()
    assert not pauses


def uploads():
    return [each["Key"] for each in fsspec.filesystem("s3").list_multipart_uploads("bucket")]


@pytest.mark.slow
def test_no_parts_are_left_by_a_failed_upload_or_after_a_killed_one(folder):
    def handle(request, serve):
        return s3.error(403, "AccessDenied") if request.args.get("partNumber") == "2" else serve()

    before = uploads()
    with s3.intercepted(handle), pytest.raises(RunError, match="AccessDenied"):
        folder.write("large", LARGE)
    assert (uploads(), folder.names()) == (before, [])

    for key in (f"{folder.name}/step-1/file", f"{folder.name}-other/file"):
        fsspec.filesystem("s3").call_s3("create_multipart_upload", Bucket="bucket", Key=key)
    folder.abort_uploads()
    assert uploads() == [*before, f"{folder.name}-other/file"]


@contextmanager
def failing_at_first(owner, name, number):
    real, calls = getattr(owner, name), itertools.count()

    def call(*arguments, **options):
        if next(calls) == 0:
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    with mock.patch.object(owner, name, call):
        yield


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(os, "fsync"), *((LocalFileSystem, name) for name in ("ls", "info", "cat_file"))],
)
def test_a_network_disk_may_fail_once(tmp_path, pauses, owner, name, number):
    state = random.getstate()
    with failing_at_first(owner, name, number):
        use_everything(Folder.at(tmp_path / "run"), tmp_path)
    assert len(pauses) == 1
    assert random.getstate() == state


def test_a_retried_line_of_metrics_is_written_once(tmp_path):
    log = MetricsLog(Folder.at(tmp_path), 0, 0)

    @contextmanager
    def fail_on_close(path, mode, real=type(tmp_path).open, calls=iter([True, False])):  # noqa: B008
        with real(path, mode) as file:
            yield file
        if next(calls):
            raise OSError(errno.EIO, "Input/output error")

    with mock.patch("pathlib.Path.open", fail_on_close):
        log.append({"step": 1})
    assert (tmp_path / METRICS).read_text() == '{"step": 1}\n'


def test_an_export_to_a_network_disk_is_retried(tmp_path, pauses):
    with failing_at_first(os, "fsync", errno.EIO):
        publish(Folder.at(tmp_path / "model"), lambda to: (to / "weights").write_text("1"))
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "weights"]
    assert len(pauses) == 1


@contextmanager
def room_for(size):
    """The kernel stores the first `size` bytes of a file and then refuses, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Can't write .*File too large"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_reported_at_once_and_what_was_there_stays(tmp_path, pauses):
    folder = Folder.at(tmp_path)
    folder.write_json("run.json", "old")
    publish(folder / "model", lambda to: (to / "weights").write_text("old"))
    log = MetricsLog(folder, 0, 0)
    log.append({"step": 1})
    before = {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")}

    with room_for(16):
        folder.write_json("run.json", "new" * 9)
    with room_for(16):
        publish(folder / "model", lambda to: (to / "weights").write_text("new" * 9))
    with room_for(16):
        log.append({"step": 2})
    assert {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")} == before
    assert list(read_metrics(folder)) == [{"step": 1}]
    assert not pauses


def test_another_store_takes_a_large_file_and_keeps_nothing_of_a_failed_one(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "READ_BYTES", 1 << 20)
    folder = Folder.at(f"memory://{tmp_path.name}")
    use_everything(folder, tmp_path)

    def pieces():
        yield LARGE
        raise PermissionError(errno.EACCES, "Permission denied")

    with pytest.raises(RunError, match="Permission denied"):
        folder.write_pieces("large", 2 * len(LARGE), pieces)
    assert folder.names() == ["small"]
    folder.remove("small")
