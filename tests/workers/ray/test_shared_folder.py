"""The order of a copy's requests. tests/workers/hosts copies between real nodes."""

from types import SimpleNamespace

import pytest

from isotrain.errors import RunError
from isotrain.system.digests import digests
from isotrain.workers.ray import shared_folder
from isotrain.workers.ray.shared_folder import ClusterFolder

CONTENTS = {"a": b"0123456789", "empty": b"", "part/b": b"abcdefghijk"}


@pytest.fixture
def outstanding(monkeypatch):
    """The number of unanswered requests, each time that the copy waits for one."""
    pending, counts = [], []

    def request(*arguments):
        pending.append(arguments)
        return arguments

    def get(arguments):
        counts.append(len(pending))
        pending.remove(arguments)
        return shared_folder._read_chunk(*arguments)

    task = SimpleNamespace(options=lambda: SimpleNamespace(remote=request))
    monkeypatch.setattr(shared_folder, "ray", SimpleNamespace(remote=lambda _: task, get=get))
    monkeypatch.setattr(shared_folder, "on_node", lambda node: {})
    monkeypatch.setattr(shared_folder, "_CHUNK_BYTES", 3)
    return counts


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    origin = tmp_path / "origin"
    (origin / "part").mkdir(parents=True)
    for name, content in CONTENTS.items():
        (origin / name).write_bytes(content)
    sizes = {name: len(content) for name, content in CONTENTS.items()}
    checksums = digests([origin / name for name in CONTENTS])
    select = shared_folder._all_files
    return ClusterFolder(tmp_path / "unmounted", select, sizes, checksums, origin, "driver")


def test_four_chunks_are_in_flight_across_files_and_a_good_copy_is_kept(folder, outstanding):
    copy = folder.local_path()
    assert folder.local_path() == copy
    assert outstanding == [4, 4, 4, 4, 4, 3, 2, 1]
    assert {name: (copy / name).read_bytes() for name in CONTENTS} == CONTENTS


def test_a_damaged_copy_is_made_again(folder, outstanding):
    (folder.local_path() / "a").write_bytes(b"9876543210")
    assert (folder.local_path() / "a").read_bytes() == CONTENTS["a"]


def test_a_file_that_changed_on_the_driver_is_not_used(folder, outstanding):
    (folder.origin / "a").write_bytes(b"9876543210")
    with pytest.raises(RunError, match="changed during the run"):
        folder.local_path()
