"""A storage error is never taken for a missing file, which would leave a shard out."""

import errno
import os
import threading
import uuid
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem
from moto.s3.exceptions import S3ClientError
from moto.s3.responses import S3Response

from isotrain.data.sources import open_table
from isotrain.data.writers import check_destination
from isotrain.errors import InputError
from tests.support import s3
from tests.support.tables import rows_of

SHARDS = {"day-1/in/a.txt": b"a", "day-2/in/b.txt": b"b"}
SOURCES = ["", "/*/in/*.txt", "/day-?/*/*", "/**/*.txt"]


class ExpiredToken(S3ClientError):
    code = 403

    def __init__(self):
        super().__init__("ExpiredToken", "The token has expired.")


@pytest.fixture(scope="module")
def bucket():
    with s3.bucket() as url:
        yield url


def with_shards(url):
    filesystem, path = fsspec.core.url_to_fs(url, **({} if "://" in url else {"auto_mkdir": True}))
    filesystem.pipe({f"{path}/{name}": content for name, content in SHARDS.items()})
    return url


def texts(source):
    return [row["text"] for row in rows_of(open_table(source))]


def fail_on(monkeypatch, owner, method, word, error):
    """Make `method` raise `error` when one of its arguments contains `word`."""
    real = getattr(owner, method)

    def failing(*arguments, **options):
        if any(word in argument for argument in arguments if isinstance(argument, str)):
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, failing)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("method", "word"), [("_bucket_response", "day-2"), ("_key_response", "b.txt")]
)
def test_s3_refusing_a_listing_or_a_shard_is_an_error(bucket, monkeypatch, source, method, word):
    folder = with_shards(f"{bucket}/{uuid.uuid4().hex}")
    assert texts(folder + source) == ["a", "b"]
    fail_on(monkeypatch, S3Response, method, word, ExpiredToken())
    with pytest.raises(InputError, match=r"Can't (open|read) s3://.*(expired|Forbidden)"):
        open_table(folder + source)


@pytest.mark.parametrize("source", SOURCES)
def test_a_shard_uploaded_since_the_last_listing_is_read(bucket, source):
    folder = with_shards(f"{bucket}/{uuid.uuid4().hex}")
    assert texts(folder + source) == ["a", "b"]
    other_client = s3fs.S3FileSystem(skip_instance_cache=True)
    other_client.pipe_file(f"{folder}/day-2/in/c.txt", b"c")
    other_client.call_s3("put_object", Bucket="bucket", Key=f"{folder.split('/')[-1]}/day-2/")
    assert texts(folder + source) == ["a", "b", "c"]


@pytest.mark.parametrize("source", SOURCES)
def test_a_stale_network_mount_is_an_error(tmp_path, monkeypatch, source):
    folder = with_shards(str(tmp_path))
    fail_on(monkeypatch, os, "scandir", "day-2", OSError(errno.ESTALE, "Stale file handle"))
    with pytest.raises(InputError, match="Stale file handle"):
        open_table(folder + source)
    assert texts(f"{folder}/day-[1]/*/*.txt") == ["a"]


def test_links_are_followed_once_and_a_broken_one_is_an_error(tmp_path):
    with_shards(str(tmp_path / "elsewhere"))
    (folder := tmp_path / "data").mkdir()
    for name, target in {"one": "../elsewhere", "same": "../elsewhere", "loop": "."}.items():
        (folder / name).symlink_to(target)
    assert texts(folder) == ["a", "b"]
    (folder / "c.txt").write_text("c")
    (folder / "d.txt").symlink_to("gone")
    for source in (folder, f"{folder}/*.txt"):
        with pytest.raises(InputError, match=r"Can't read .*d\.txt"):
            open_table(source)


def test_a_web_server_error_is_not_a_missing_file(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if "busy" in self.path else super().send_head()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(InputError, match=r"Can't open .*503"):
                open_table(f"http://127.0.0.1:{server.server_port}/busy.csv")
            with pytest.raises(InputError, match="no such file"):
                open_table(f"http://127.0.0.1:{server.server_port}/absent.csv")
        finally:
            server.shutdown()


def test_a_destination_that_cannot_be_looked_up_is_refused(bucket, monkeypatch):
    check_destination(f"{bucket}/out.csv")
    fail_on(monkeypatch, S3Response, "_key_response", "/out.csv", ExpiredToken())
    fail_on(monkeypatch, MemoryFileSystem, "info", "/out.csv", TimeoutError("timed out"))
    for destination in (f"{bucket}/out.csv", "memory://out.csv"):
        with pytest.raises(InputError, match="Can't write to"):
            check_destination(destination)


def test_the_root_of_a_file_system_can_be_the_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "shards.zip", "w") as archive:
        for name, content in SHARDS.items():
            archive.writestr(name, content)
    assert texts(f"zip://::{tmp_path}/shards.zip") == ["a", "b"]
