"""A strategy can run in the user's own process: it stays local, and leaves nothing behind."""

import ipaddress
import os
import subprocess
import sys
import weakref
from dataclasses import replace

import psutil
import pytest
import torch
import torch.distributed as dist

from isotrain.errors import InputError
from isotrain.strategies import strategy_class
from tests.strategies.cases import Case
from tests.strategies.harness import SHARDED, open_strategy, take_step

CASE = Case("odd", "adamw")


def listening_addresses():
    connections = psutil.Process().net_connections()
    return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}


def globals_now():
    return dict(os.environ), dist.is_initialized(), sys.excepthook, torch.nn.functional.linear


@pytest.mark.parametrize("strategy", SHARDED)
def test_a_lone_worker_listens_on_loopback_only_and_closing_undoes_everything(strategy):
    torch.optim.SGD([torch.zeros(1)])  # The first optimiser makes torch set variables of its own.
    before, already_listening = globals_now(), listening_addresses()
    with open_strategy(strategy, CASE) as opened:
        take_step(opened, CASE, 0)
        opened_addresses = listening_addresses() - already_listening
        assert all(ipaddress.ip_address(address.ip).is_loopback for address in opened_addresses)
        held = [weakref.ref(opened.objective.model)]
        held += [weakref.ref(piece.values.untyped_storage()) for piece in opened.state().slices]
        assert all(reference() is not None for reference in held)
    assert globals_now() == before
    assert [reference() for reference in held if reference() is not None] == []

    # torch's caches may keep the process's first group, but later ones must not pile up.
    already_listening = listening_addresses()
    with open_strategy(strategy, CASE):
        assert listening_addresses() - already_listening
    assert listening_addresses() <= already_listening


@pytest.mark.parametrize("strategy", SHARDED)
def test_a_model_that_fails_to_build_leaves_the_process_as_it_was(strategy):
    before = globals_now()
    with pytest.raises(KeyError, match="absent"):
        open_strategy(strategy, replace(CASE, model="absent"))
    assert globals_now() == before


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
def test_a_missing_deepspeed_names_its_install_command(monkeypatch, strategy):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(InputError, match=r'pip install "\.\[deepspeed\]"'):
        strategy_class(strategy)


FIRST_START = """
import sys
from isotrain.strategies import strategy_class
from tests.strategies.cases import Case
from tests.strategies.harness import train

strategy_class("zero3")
assert "deepspeed" not in sys.modules
commands = []
sys.addaudithook(lambda event, details: event == "subprocess.Popen" and commands.append(details[1]))
for strategy in ("zero1", "zero2", "zero3"):
    train(strategy, Case("odd"))
programs = {command[0].split("/")[-1] for command in commands}
assert programs <= {"file", "uname", "ldconfig"}, commands  # Python's own look at the platform.
assert "mpi4py" not in sys.modules
"""


@pytest.mark.full
def test_deepspeeds_first_start_is_silent_and_needs_no_compiler_or_home(tmp_path, pytestconfig):
    finished = subprocess.run(
        [sys.executable, "-c", FIRST_START],
        cwd=pytestconfig.rootpath,
        env={"HOME": str(tmp_path), "PATH": ""},
        capture_output=True,
        text=True,
    )
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
    assert list(tmp_path.iterdir()) == []
