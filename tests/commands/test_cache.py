"""`isotrain cache`: what it lists, and what `--prune` deletes and leaves."""

import errno
import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import isotrain
from isotrain.commands.cache import survey
from isotrain.commands.cache.kinds import KINDS
from isotrain.commands.saved_answers import saved_answers
from isotrain.corpus.page_cache import PageCache
from isotrain.data import memory
from isotrain.data.cache import Encoded, cached, cached_afterwards
from isotrain.system import digests
from isotrain.system.leases import leases_extended
from isotrain.system.scratch import scratch_folder
from tests.support.runs import (
    before_the_job,
    flags,
    interrupted_at,
    invoke,
    rewind,
    start,
    wait_for_training,
)

KEY = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path: path.read_bytes() for path in found if not path.is_symlink()}


def states(*, prune=False):
    return {(entry.kind.folder, entry.state) for entry in survey(prune=prune)}


def tokens(key, source="rows.csv", encoding=lambda: None):
    def encode():
        encoding()
        yield Encoded([{"input_ids": [1, 2, 3]}], [3], rows_used=1)

    return cached(key, {"input_ids": "<i4"}, encode, source)


def test_every_folder_that_the_source_makes_in_the_cache_is_known():
    source = "".join(path.read_text() for path in Path(isotrain.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'cache_root\(\) / "([\w-]+)"', source)) == {k.folder for k in KINDS}


def test_a_missing_cache_is_empty_and_is_not_created(root):
    assert invoke("cache").output == f"The cache in {root} is empty.\n"
    assert invoke("cache", "--prune").output.startswith("Freed 0 B.\n")
    assert not root.exists()
    root.touch()
    assert "Check ISOTRAIN_CACHE" in invoke("cache").stderr


def test_an_ended_run_is_listed_and_freed_and_still_resumes(train, root):
    options = train.options("classification", 0.2, max_steps=4, save_steps=2)
    run = train("classification", 0.2, **options)
    whole, size = run.model_bytes, sum(map(len, files(root).values()))
    listing = invoke("cache").output
    name = re.escape(Path(options["train_data"]).name)
    row = rf"tokens/\w+ +[\d.]+ KiB +\d+-\d\d-\d\d \d\d:\d\d +unused +\S*{name} \(\d+ rows, "
    assert re.search(row, listing), listing
    assert f"--prune` would free {size / 1024:.1f} KiB." in listing
    pruned = invoke("cache", "--prune").output
    assert f"Freed {size / 1024:.1f} KiB.\nThe cache in {root} is empty." in pruned
    assert files(root) == {}
    rewind(run, 2)
    assert train("classification", 0.2, **options).model_bytes == whole


def test_pruning_during_a_run_frees_only_what_it_does_not_use(train, monkeypatch):
    found = []

    def prune(_):
        found.extend(
            (each.subject.startswith("old.csv"), each.state) for each in survey(prune=True)
        )

    tokens("old", "old.csv")
    before_the_job(monkeypatch, interrupted_at(2, prune))
    train("classification", max_steps=2, eval_fraction=0.2)
    assert set(found) == {(True, "freed"), (False, "in use")}


def test_use_renews_the_time_and_no_credential_or_control_code_is_shown(root):
    folder = tokens("key", "https://ann:s3cr3t-value@host/\x1b[2Jrows\n.csv").folder
    summary = folder / "summary.json"
    assert "s3cr3t" not in summary.read_text()
    for path in files(root):
        os.utime(path, (1e9, 1e9))
    listing = invoke("cache").output
    assert "2001-09-0" in listing
    assert "https://***@host/\\x1b[2Jrows\\n.csv (1 row, 3 tokens)" in listing
    tokens("key")
    assert "2001-09-0" not in invoke("cache").output
    summary.write_text(summary.read_text().replace("***", "ann:s3cr3t-value"))  # As once stored.
    assert "s3cr3t" not in invoke("cache").output


def test_whatever_is_being_written_or_read_is_in_use(root):
    seen = []
    held = tokens("key", encoding=lambda: seen.append(states(prune=True)))
    assert seen == [{("tokens", "in use")}]
    pages = PageCache()
    pages.store(KEY, b"page")
    with scratch_folder() as folder, saved_answers("out.csv", "model"):
        (folder / "download").write_bytes(b"weights")
        kinds = ("tokens", "corpus", "scratch", "predictions")
        assert states(prune=True) == {(kind, "in use") for kind in kinds}
    del held, pages
    assert states(prune=True) == {("tokens", "freed"), ("corpus", "freed")}
    assert states() == set()


def test_what_one_trial_used_stays_for_the_next():
    with leases_extended():
        tokens("key")
        assert states(prune=True) == {("tokens", "in use")}
    assert states(prune=True) == {("tokens", "freed")}


def test_notes_and_logs_are_freed_and_what_may_be_the_only_copy_is_kept(
    root, tiny, train, tmp_path, monkeypatch
):
    monkeypatch.setattr(digests, "_LARGE_BYTES", 0)
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 0)
    (flat := tmp_path / "train.bin").write_bytes((np.arange(4000, dtype="<u2") % 90).tobytes())
    os.utime(flat, (1e9, 1e9))
    digests.digests([flat])
    memory.remember("key", b"content")
    train("causal-lm", train_data=flat, max_steps=1)
    text = {name: tiny.recipe("causal-lm")[name] for name in ("model", "train_data")}
    isotrain.prepare(**text, output=tmp_path / "corpus", workers=1)
    (logs := root / "logs" / f"prepare-{KEY[:12]}").mkdir(parents=True)
    (logs / "worker-0.log").write_text("Killed")
    isotrain.launch(lambda: None)
    with pytest.raises(KeyboardInterrupt), saved_answers("s3://ann:s3cr3t-value@b/out.csv", "id"):
        raise KeyboardInterrupt
    (root / "datasets").mkdir()
    (root / "datasets" / "org%2Fname%20None.json").write_text('{"files":{}}')
    only_copies = files(root / "launches") | files(root / "predictions") | files(root / "datasets")

    listing = invoke("cache").output
    assert "unfinished isotrain predict: s3://***@b/out.csv" in listing
    assert "The list of files in org/name\n" in listing
    freed = {(kind, "freed") for kind in ("digests", "readings", "token-files", "prepared", "logs")}
    kept = {(kind, "kept") for kind in ("launches", "predictions", "datasets")}
    assert states(prune=True) == freed | kept
    left = files(root)
    assert {path: left[path] for path in left.keys() - files(root / "leases")} == only_copies


def test_a_users_own_files_are_left_even_under_the_same_names(root):
    mine = ["notes.txt", "hub/models--gpt2/blobs/a", "tokens/vocab.txt", "logs/train.log"]
    mine += ["scratch/tmpabcdefgh/files/draft", "corpus/pages/1.html", f"corpus/pages/{KEY}"]
    mine += [f"{kind}/{KEY}" for kind in ("readings", "digests", "token-files")]
    mine += [f"tokens/{KEY}/weights", f"shared/{KEY}/photo.jpg", f"prepared/{KEY * 2}"]
    mine += ["leases/flat.pdf", "readings/tmpabcdefgh/essay", f"tokens/{KEY[::-1]}.lock"]
    for name in mine:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")
        os.utime((root / name).parent, (1e9, 1e9))
    before = files(root)
    tokens("key")
    assert states(prune=True) == {("tokens", "freed")}
    assert files(root) == before


def test_no_link_is_followed(root, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ISOTRAIN_CACHE", str(outside := tmp_path / "outside"))
        theirs = tokens("key").folder
        memory.remember("key", b"content")
    before = files(outside)
    (root / "tokens").mkdir(parents=True)
    (root / "tokens" / KEY).symlink_to(theirs)
    (root / "readings").symlink_to(outside / "readings")
    (logs := root / "logs" / f"prepare-{KEY[:12]}").mkdir(parents=True)
    (logs / "link").symlink_to(outside)
    assert f"{root / 'readings'} is a link" in invoke("cache", "--prune").output
    assert (files(outside), logs.exists()) == (before, False)


def test_a_full_disk_can_be_freed(root, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    tokens("key")
    monkeypatch.setattr(Path, "mkdir", full)
    assert states(prune=True) == {("tokens", "freed")}


def test_runs_that_start_during_constant_pruning_get_whole_tokens():
    done, freed = threading.Event(), []

    def prune():
        while not done.is_set():
            freed.extend(each for each in survey(prune=True) if each.state == "freed")

    (pruner := threading.Thread(target=prune)).start()
    try:
        batch = Encoded([{"input_ids": [1, 2, 3]}], [3], rows_used=1)
        while len(freed) < 30 and pruner.is_alive():
            for opened in (
                tokens("key"),
                cached_afterwards(lambda: "other", {"input_ids": "<i4"}, [batch], "rows.csv"),
            ):
                assert opened.verified().read(np.array([0]))[0]["input_ids"].tolist() == [1, 2, 3]
            del opened
            done.wait(0.003)
        assert pruner.is_alive()
    finally:
        done.set()
        pruner.join()


def test_the_command_imports_no_large_library():
    script = "import sys, isotrain.cli.cache; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.slow
def test_a_live_run_holds_its_files_and_a_killed_one_holds_nothing(train, root):
    options = train.options("classification", max_steps=100_000, output_dir="memory://run")
    with start("train", *flags(options | {"report_to": "none"})) as driver:
        wait_for_training(driver)  # Until then, a kill can leave a folder that is half made.
        assert {"tokens", "scratch"} <= {kind for kind, _ in states()}
        assert list(root.glob("scratch/*/files/driver.log"))
        assert {state for _, state in states(prune=True)} == {"in use"}
        driver.kill()
        driver.communicate()
    assert {("tokens", "freed"), ("scratch", "freed")} <= states(prune=True)
    assert files(root) == {}


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_ray_workers_copy_is_in_use_on_a_host_without_the_driver(
    cluster, train, tmp_path, monkeypatch
):
    from isotrain.workers.ray.launcher import RayLauncher

    def look(_):
        found = {(entry.kind.folder, entry.state) for entry in survey(prune=True)}
        (tmp_path / "seen").write_text(repr(sorted(found)))

    def share(self, folder, select=None, real=RayLauncher.share):
        """As if the nodes didn't mount the driver's disk."""
        return replace(real(self, folder, select), path=tmp_path / "unmounted")

    monkeypatch.setattr(RayLauncher, "share", share)
    before_the_job(monkeypatch, interrupted_at(2, look))
    run = train("classification", max_steps=3, address=cluster.address, workers=1)
    assert (tmp_path / "seen").read_text() == "[('shared', 'in use')]"
    assert run.steps == [1, 2, 3]
