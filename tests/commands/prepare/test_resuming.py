"""A rerun keeps what still fits, and never mixes shards of different rows or options."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from isotrain import InputError, RunError, StoppedError
from isotrain.commands.prepare.encoding import Encoding
from isotrain.commands.prepare.reader import FileReader
from isotrain.corpus.finding import open_corpus
from isotrain.runs.lock import hold
from isotrain.runs.storage import Folder
from tests.commands.prepare.cases import PIECE, contents, texts, write


@contextmanager
def calls_of(owner, name, before=lambda count: None):
    """Yield a list of the first argument of each call."""
    calls, real = [], getattr(owner, name)

    def counted(self, first, *rest):
        before(len(calls))
        calls.append(first)
        return real(self, first, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield calls


def interrupt(prepare, source, output, owner=Folder, name="write", after=12):
    def stop(count):
        if count == after:
            raise KeyboardInterrupt

    with calls_of(owner, name, stop), pytest.raises(StoppedError, match="again to resume"):
        prepare(source, output=output)


def test_a_stop_at_any_write_or_removal_is_resumed_to_the_same_bytes(prepare, tmp_path):
    path = write(tmp_path / "rows.jsonl", texts(35))
    with calls_of(Folder, "write") as writes, calls_of(Folder, "remove") as removals:
        expected = contents(prepare(path))
    assert len(expected) == 3
    for name, calls in (("write", writes), ("remove", removals)):
        for count in range(len(calls)):
            interrupt(prepare, path, output := tmp_path / f"{name}-{count}", Folder, name, count)
            assert contents(prepare(path, output=output)) == expected


def test_a_resume_skips_finished_files_and_the_finished_pieces_of_one(prepare, tmp_path):
    data, output = tmp_path / "data", tmp_path / "stopped"
    write(data / "a.jsonl", texts(200))
    write(data / "b.jsonl", texts(150, seed=1))
    with calls_of(Encoding, "encode") as whole:
        expected = contents(prepare(data))
    interrupt(prepare, data, output, Encoding, "encode", after=len(whole) - 1)
    with pytest.raises(InputError, match="isotrain prepare"):
        open_corpus(output, None, None, print)
    sorted(output.glob("00001-*.bin"))[1].write_bytes(b"cut")
    with calls_of(Encoding, "encode") as encoded, calls_of(FileReader, "read") as read:
        assert contents(prepare(data, output=output)) == expected
    assert [file.name for file in read] == [f"{data}/b.jsonl"]
    assert 0 < sum(map(len, encoded)) < 50


@pytest.mark.parametrize("change", ["word", "line numbers", "tokenizer", "column"])
def test_a_rerun_with_a_change_equals_a_fresh_run(prepare, tiny, tmp_path, change):
    rows = [{"text": text, "other": text[::-1]} for text in texts(60)]
    path, output = write(tmp_path / "rows.jsonl", rows), tmp_path / "stopped"
    with calls_of(Folder, "write") as writes:
        old = contents(prepare(path))
    interrupt(prepare, path, output, after=len(writes) - 1)  # Only the manifest is missing.
    before = path.stat()
    if change == "word":
        path.write_text(path.read_text().replace("w1", "w2", 1))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "line numbers":
        path.write_text("\n" + path.read_text())
    options = {"tokenizer": {"model": tiny.model("gpt2")}, "column": {"text_column": "other"}}
    given = options.get(change, {})
    assert (
        contents(prepare(path, output=output, **given)) == contents(prepare(path, **given)) != old
    )


def test_a_repaired_row_keeps_the_work_before_it(prepare, tmp_path):
    rows, output = texts(400), tmp_path / "stopped"
    path = write(tmp_path / "rows.jsonl", [*rows[:390], {"text": ["a", "list"]}, *rows[391:]])
    with pytest.raises(InputError, match=r"rows.jsonl, line 391: .* holds a list"):
        prepare(path, output=output, workers=2)
    assert len(list(output.glob("*.bin"))) > 5
    with pytest.raises(InputError, match="line 391"):
        prepare(path, output=output)
    write(path, rows)
    with calls_of(Encoding, "encode") as encoded:
        prepare(path, output=output)
    assert sum(map(len, encoded)) < 50
    assert contents(output) == contents(prepare(path))


def test_a_finished_folder_is_left_alone_or_refused(prepare, tiny, tmp_path):
    path = write(tmp_path / "rows.jsonl", rows := texts(60))
    before = contents(output := prepare(path))
    for times_read in (0, 1, 0):  # The same rows are written again in between.
        if times_read:
            write(path, rows)
        with calls_of(FileReader, "read") as read, calls_of(Folder, "write") as writes:
            prepare(path, output=output)
        assert (len(read), writes, prepare.result.prepared) == (times_read, [], False)
    for options in ({"model": tiny.model("gpt2")}, {"max_length": 9}):
        with pytest.raises(InputError, match="another tokenizer or other options"):
            prepare(path, output=output, **options)
    with pytest.raises(InputError, match="from other rows"):
        prepare(write(path, rows[::-1]), output=output)
    with pytest.raises(InputError, match="from other files"):
        prepare(write(path, rows[1:]), output=output)
    assert contents(output) == before
    next(output.glob("*.bin")).unlink()
    with pytest.raises(InputError, match="has lost its shard"):
        prepare(write(path, rows), output=output)


def test_a_file_that_changes_meanwhile_gives_no_manifest(prepare, tmp_path):
    data, output = tmp_path / "data", tmp_path / "out"
    write(data / "a.jsonl", texts(9))
    changing = calls_of(Encoding, "encode", lambda _: write(data / "b.jsonl", ["w1"]))
    with changing, pytest.raises(RunError, match="changed while it was read"):
        prepare(data, output=output)
    assert not (output / "manifest.json").exists()


def test_two_prepares_in_one_folder_are_kept_apart(prepare, tmp_path):
    held = hold(Folder.at(output := tmp_path / "out"), print, print)
    with held, pytest.raises(InputError, match=r"is using .* another --output\."):
        prepare(["w1"], output=output)
    assert [path.name for path in output.iterdir()] == [".lock"]


KILLED = """
import os, signal, sys
from isotrain.cli.main import main
from isotrain.commands.prepare import pieces, receipts

pieces.FEWEST_CHARACTERS, seen = int(sys.argv.pop()), []

def receive(self, report):
    seen.append(report)
    if len(seen) == 5:
        os.kill(os.getpid(), signal.SIGKILL)

receipts.Ledger.receive = receive
main()
"""


@pytest.mark.slow
def test_a_killed_command_is_resumed_on_another_layout(prepare, tiny, tmp_path):
    path, output = write(tmp_path / "rows.jsonl.zst", texts(3000)), tmp_path / "killed"
    flags = ["--model", tiny.model("llama"), "--train-data", path, "--output", output]
    command = [sys.executable, "-c", KILLED, "prepare", *flags, "--workers", "2", str(PIECE)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert (output / "UNFINISHED").exists()
    with calls_of(Encoding, "encode") as encoded:
        prepare(path, output=output)
    assert sum(map(len, encoded)) < 2950
    assert contents(output) == contents(prepare(path))
