import hashlib
import os

import pytest

from isotrain.system import digests, progress


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_LARGE_BYTES", 1)
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -60)
    (tmp_path / "weights").write_bytes(b"before")
    return tmp_path / "weights"


def test_a_large_file_is_read_once_however_many_ask(large):
    reads = progress.current.count
    assert digests.digests([large] * 20) == [hashlib.sha256(b"before").hexdigest()] * 20
    assert progress.current.count == reads + 1


def test_a_change_that_keeps_the_size_and_the_time_is_noticed(large):
    digests.digests([large])
    before = large.stat()
    while large.stat().st_ctime_ns == before.st_ctime_ns:
        large.write_bytes(b"after!")
        os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.digests([large]) == [hashlib.sha256(b"after!").hexdigest()]
