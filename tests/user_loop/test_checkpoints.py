"""Reported checkpoints on an object store."""

import pytest
import s3fs

from isotrain.errors import RunError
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
