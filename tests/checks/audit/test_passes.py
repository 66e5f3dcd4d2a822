"""Starting and stopping the script, and what it may and may not do meanwhile."""

from pathlib import Path

import psutil
import pytest

from isotrain.errors import InputError, RunError
from tests.support.network import loopback_torchrun

pytestmark = pytest.mark.slow

SPAWNING = """
import os, torch

def work(rank, size):
    torch.distributed.init_process_group(
        "gloo", "tcp://127.0.0.1:29511", rank=rank, world_size=size
    )
    from parts import train
    train(seed=0)

torch.multiprocessing.spawn(work, (int(sys.argv[1]),), nprocs=int(sys.argv[1]))
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_script_that_spawns_its_workers_is_audited(audit, written):
    assert audit(written(SPAWNING), "{workers}").faults == ["same-dropout"]


def test_a_fixed_number_of_spawned_workers_is_told_of_the_placeholder(audit, written):
    with pytest.raises(InputError, match=r"spawns 4 processes.*\{workers\}"):
        audit(written(SPAWNING), 4)


def test_a_script_that_starts_processes_by_hand_is_told_what_to_change(audit, written):
    script = written("import multiprocessing\nmultiprocessing.Process(target=lambda: 0).start()")
    with pytest.raises(InputError, match=r"torch\.multiprocessing\.spawn"):
        audit(script)


def test_a_script_that_runs_torchrun_is_told_what_to_change(audit, written, tmp_path):
    command, _ = loopback_torchrun(1, tmp_path)
    with pytest.raises(InputError, match=r"runs torch\.distributed\.run.*WORLD_SIZE"):
        audit(written(f"import subprocess\nsubprocess.run({[*command, '--help']!r})"))


def test_a_script_is_stopped_before_it_starts_ray(audit, written, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    # Were the audit to let it through, Ray would refuse this option before it starts anything.
    with pytest.raises(InputError, match=r"before it started Ray.*isotrain\.launch"):
        audit(written("import ray\nray.init(no_such_option=True)"))


def test_a_script_is_stopped_before_it_starts_isotrains_own_ray(audit, written, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(InputError, match="before it started Ray"):
        audit(written("import isotrain\nwith isotrain.connect_ray(workers=1):\n    pass"))


def test_workers_listen_on_loopback_only(audit, written):
    script = written("""
import psutil
from parts import *

train(epochs=1)
listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
assert set(listening) <= {"127.0.0.1", "::1"}, listening
""")
    assert audit(script).faults == []


def test_outputs_are_left_as_they_were(audit, written, tmp_path):
    script = written("""
import shutil
from pathlib import Path
import safetensors.torch
from parts import *

elsewhere = Path(sys.argv[1])
assert Path("../data.txt").read_text() == "rows"
if RANK == 0:
    assert Path("out/notes.txt").read_text() == "mine" and not elsewhere.exists()
    Path("out/notes.txt").write_text("theirs")
    torch.save({}, "out/model.pt")
    safetensors.torch.save_file({}, "out/model.safetensors")
    with open(Path(__file__).resolve().parent / "out/log.txt", "a") as log:
        log.write("more")
    assert Path("out/log.txt").stat().st_size == 2**21 + 4
    shutil.rmtree("old")
    elsewhere.mkdir()
    for _ in range(2):
        torch.save({}, elsewhere / "model.pt")
    Path(sys.argv[2], "new.txt").write_text("new")
train(epochs=1)
""")
    for folder in ("out", "old"):
        Path(folder).mkdir()
    for name in ("out/model.pt", "out/model.safetensors", "out/log.txt", "old/model.pt"):
        Path(name).write_bytes(bytes(2**21))
    Path("out/notes.txt").write_text("mine")
    Path("../data.txt").write_text("rows")
    before = contents(tmp_path)
    assert audit(script, tmp_path / "elsewhere", "{scratch}").faults == []
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "change",
    [
        "torch.save({}, path)",
        "open(path, 'w')",
        "os.remove(path)",
        "open('new', 'w').close(); os.replace('new', path)",
        "shutil.rmtree(os.path.dirname(path))",
    ],
)
def test_a_change_to_an_existing_file_elsewhere_is_stopped(audit, written, tmp_path, change):
    model = tmp_path / "outputs" / "model.pt"
    model.parent.mkdir()
    model.write_text("mine")
    with pytest.raises(InputError, match=r"before it changed .*outputs.*\{scratch\}"):
        audit(written(f"import os, shutil, torch\npath = sys.argv[1]\n{change}"), model)
    assert model.read_text() == "mine"


def test_a_failure_on_one_worker_shows_its_traceback_and_ends_the_others(audit, written):
    script = written("""
from parts import *

def broken(model, batch):
    if RANK == 1:
        print("about to fail")
        raise ValueError("no such row")
    backward(model, batch)

train(backward=broken)
""")
    before = psutil.Process().children(recursive=True)
    with pytest.raises(RunError, match="on 2 workers, in worker 1") as raised:
        audit(script)
    for part in ("about to fail", "ValueError: no such row", f'File "{script.resolve()}"'):
        assert part in str(raised.value)
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [("sys.exit(3)", r"sys\.exit\(3\)"), ("import os; os._exit(4)", "status 4"), ("if", "Syntax")],
)
def test_a_script_that_exits_badly_has_failed(audit, written, text, message):
    with pytest.raises(RunError, match=message):
        audit(written(text))


def test_a_script_that_hangs_is_ended(audit, written):
    with pytest.raises(RunError, match=r"still running after 0\.5 s.*--timeout"):
        audit(written("import time\ntime.sleep(600)"), timeout_seconds=0.5)


def test_a_script_that_never_trains_does_not_pass(audit, written):
    with pytest.raises(InputError, match="without a step"):
        audit(written("print('done')"))


@pytest.mark.parametrize("call", ["create_repo('a/b')", "HfApi().upload_folder(repo_id='a/b')"])
def test_an_upload_to_the_hub_is_stopped(audit, written, call):
    """The tests' hub is offline, so nothing would be sent either way."""
    with pytest.raises(InputError, match="push_to_hub=False"):
        audit(written(f"import huggingface_hub\nhuggingface_hub.{call}"))
