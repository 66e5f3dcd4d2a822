"""Reported checkpoints on an object store and on a full disk."""

import errno
from functools import partial
from unittest import mock

import pytest
import s3fs

from isotrain.errors import RunError
from isotrain.runs import lock
from isotrain.runs.storage import Folder
from isotrain.user_loop.checkpoints import Checkpoints
from tests.support import s3

pytestmark = pytest.mark.slow

FILES = {"top": "1", "a/b/deep": "22", "a/empty": ""}


@pytest.fixture(scope="module")
def bucket():
    with s3.bucket() as url:
        yield url


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/a/b").mkdir(parents=True)
    for name, text in FILES.items():
        (tmp_path / "source" / name).write_text(text)
    return tmp_path / "source"


def test_nested_files_are_uploaded_and_downloaded(bucket, source, tmp_path):
    checkpoints = Checkpoints(Folder.at(f"{bucket}/run"), None, print)
    checkpoints.save(source, [])
    copy = checkpoints.newest().download(tmp_path / "copy")
    assert {name: (copy / name).read_text() for name in FILES} == FILES


def test_saving_does_not_create_a_misspelt_bucket(bucket, source):
    with pytest.raises(RunError, match="s3://buckett/run: its bucket doesn't exist"):
        Checkpoints(Folder.at("s3://buckett/run"), None, print).save(source, [])
    assert s3fs.S3FileSystem().ls("", refresh=True) == ["bucket"]


def test_a_full_disk_leaves_nothing_of_the_new_checkpoint(source, tmp_path):
    checkpoints = Checkpoints(Folder.at(tmp_path / "run"), 1, print)
    first = checkpoints.save(source, [])
    syncs = [None, None, OSError(errno.ENOSPC, "No space left on device")]
    with mock.patch("os.fsync", side_effect=syncs), pytest.raises(RunError, match="No space left"):
        checkpoints.save(source, [])
    assert first.parent.names() == [first.name]
    assert checkpoints.newest().folder == first


def test_a_launch_that_has_lost_its_lock_saves_and_removes_nothing(bucket, source):
    folder = Folder.at(f"{bucket}/taken")
    folder.write_json(lock.LOCK, {"token": "mine"})
    checkpoints = Checkpoints(
        folder / "saved", 1, print, partial(lock.require_held, folder, "mine")
    )
    checkpoints.save(source, [])
    folder.write_json(lock.LOCK, {"token": "other"})
    (folder / "saved/checkpoint-000002").write("top", b"the other run is saving")
    with pytest.raises(lock.LockLostError):
        checkpoints.save(source, [])
    assert (folder / "saved").names() == ["checkpoint-000001", "checkpoint-000002"]
