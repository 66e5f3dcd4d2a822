"""The spool gives a file's own bytes, and fetches each of them once."""

import gzip
import json
import os
import pickle
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain.config.reading import Reading
from isotrain.data import fetching, spool, stamps
from isotrain.data.listing import files_state, list_source
from isotrain.data.locations import find_files
from isotrain.data.readers.purpose import Purpose
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support import counting, s3
from tests.support.tables import rows_of, write_files


def spooled(location, its_spool):
    return find_files(str(location), its_spool)[0][""]


@given(
    size=st.integers(0, 200),
    reads=st.lists(st.tuples(st.integers(0, 200), st.integers(1, 90), st.booleans()), max_size=6),
)
def test_any_reads_give_the_bytes_and_the_same_hash(tmp_path_factory, size, reads):
    path = tmp_path_factory.getbasetemp() / f"bytes-{size}"
    if not path.exists():
        path.write_bytes(bytes(range(40, 40 + size)))
        os.utime(path)
    content = path.read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fetching, "BLOCK", 8)
        patch.setattr(stamps, "_FINE_TICK", 0)
        expected = spooled(path, spool.Spool()).digest()
        counting.watch(path.parent)
        file = spooled(f"counted://{path}", its := spool.Spool())
        for start, count, its.keeping in reads:
            with file.open() as stream:
                stream.seek(min(start, stream.seek(0, os.SEEK_END)))
                assert stream.read(count) == content[start : start + count]
        assert file.digest() == expected
        if all(keeping for *_, keeping in reads):
            assert b"".join(file.blocks()) == content
            assert counting.read_bytes[path.name] == size


def test_a_file_that_is_written_to_during_a_pass_or_between_two_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a" * 4_000_000)
    with spooled(path, spool.Spool()).open() as stream:
        path.write_bytes(b"b" + b"a" * 3_999_999)
        with pytest.raises(InputError, match=r"a\.txt changed while it was being read"):
            stream.read()
    file = spooled(path, its := spool.Spool())
    file.digest()
    its.release()
    path.write_bytes(b"b" + b"a" * 3_999_998 + b"c")
    with pytest.raises(InputError, match="changed while it was being read"):
        list(file.blocks())


def test_without_room_for_a_copy_the_source_is_read_again(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.csv": "text,label\na,b\n", "not-a-folder": ""})
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "not-a-folder"))
    table = open_table(tmp_path / "a.csv", purpose=Purpose(spool=spool.Spool()))
    assert rows_of(table) == [{"text": "a", "label": "b"}]


def test_a_web_server_without_ranges_gets_one_request_and_has_no_version(tmp_path):
    lines, requests = [f"line {number} {'x' * 300}" for number in range(20_000)], []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.command)

    write_files(tmp_path, {"a.txt": "\n".join(lines)})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.txt"
            table = open_table(url, purpose=Purpose(spool=spool.Spool()))
            assert [row["text"] for row in rows_of(table, 999)] == lines
            assert table.fingerprint()
            assert files_state(url, Reading()) is None
        finally:
            server.shutdown()
    assert requests.count("GET") == 1


def test_rewriting_at_once_with_the_same_size_and_time_changes_the_stamp(tmp_path):
    path, versions = tmp_path / "a.txt", set()
    for number in range(10):
        path.write_text(str(number))
        os.utime(path, (1, 1))
        versions.add(stamps.stamp_of(fsspec.filesystem("file"), str(path)).version)
    assert len(versions - {None}) == 10


def test_whole_seconds_are_waited_out_and_a_clock_that_is_ahead_is_not_trusted(monkeypatch):
    waits, now = [], 1000 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: now + 10**8)
    monkeypatch.setattr(time, "sleep", waits.append)

    def version(created):
        listed = {"size": 1, "ino": 7, "mtime": 5.0, "created": created}
        return stamps.stamp_of(fsspec.filesystem("memory"), "a", listed).version

    assert version(900.0)
    assert version(1000.0)
    assert waits == [pytest.approx(1.9)]
    assert version(1060.0) is None


@pytest.mark.slow
def test_on_s3_a_rewritten_added_or_removed_object_is_noticed():
    with s3.bucket() as url:
        other = type(fsspec.core.url_to_fs(url)[0])(skip_instance_cache=True)
        other.pipe({f"{url}/d/a.txt": b"a\n" * 400_000, f"{url}/d/b.txt": b"b"})
        states = partial(map, lambda end: files_state(f"{url}/d{end}", Reading()))
        first = [*states(["", "/*.txt", "/a.txt"])]
        assert None not in first
        assert first == [*states(["", "/*.txt", "/a.txt"])]
        table = open_table(f"{url}/d", purpose=Purpose(spool=spool.Spool()))
        assert len(rows_of(table, 9999)) == 400_001
        other.pipe(f"{url}/d/a.txt", b"c\n" * 400_000)
        assert set(first).isdisjoint(states(["/a.txt", "/*.txt", ""]))
        before = [*states([""])]
        other.rm(f"{url}/d/b.txt")
        assert before != [*states([""])]


def test_listed_files_give_the_rows_of_open_table_in_one_pass_each(tmp_path):
    def shard(name, count):
        rows = ({"text": f"{name} {n} {os.urandom(500).hex()}"} for n in range(count))
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    files = {
        "train-10.jsonl.gz": gzip.compress(shard("a", 2500), 1),
        "train-2.jsonl": shard("b", 1500) + b'{"text": "caf\xe9 cr\xe8me", "id": 1}\n',
        "train-3.jsonl": b"",
        "test.jsonl": shard("c", 3),
    }
    source = f"counted://{write_files(tmp_path, files)}"
    counting.watch(tmp_path)
    listing = pickle.loads(pickle.dumps(list_source(source, Reading())))
    assert not counting.opens
    assert [file.stamp.size for file in listing.files] == [
        len(files[name]) for name in ("train-2.jsonl", "train-3.jsonl", "train-10.jsonl.gz")
    ]
    parts = [file.read(partial(rows_of, size=64), Reading()) for file in listing.files]
    assert counting.read_bytes["train-10.jsonl.gz"] == len(files["train-10.jsonl.gz"])
    whole = open_table(source)
    assert parts[1] is None
    assert parts[0][-1] == {"text": "café crème", "id": 1}
    assert [row["text"] for row in parts[0] + parts[2]] == [row["text"] for row in rows_of(whole)]
    assert listing.notes == whole.notes[:1]
    assert list_source(["a text"], Reading()) is None
