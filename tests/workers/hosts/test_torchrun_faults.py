"""Runs under torchrun's multi-node form end with the one-worker model, whatever breaks."""

import time

import psutil
import pytest

from tests.support.hosts import Hosts
from tests.support.runs import Run, flags, wait_until
from tests.workers.hosts.launching import Torchrun, with_own_copies

STALL_SECONDS = 20


def layouts(run):
    return [layout["workers"] for layout in run.record["layouts"]]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_run_outlives_a_lost_worker_a_cut_link_and_lost_hosts(options, gate, alone):
    run = Run(options["output_dir"])
    with Hosts(2) as hosts:
        first, second = hosts
        words = flags(with_own_copies(options, hosts) | {"stall_timeout": STALL_SECONDS})
        command = *gate.command, "train", *words
        torchrun = Torchrun(hosts, 2, *command, restarts=5, shared_store=False)
        leader, _ = map(torchrun.start, hosts)
        gate.run_to(4, 2, leader)

        gate.worker_on(second).kill()
        wait_until(lambda: len(layouts(run)) == 2, leader)
        gate.run_to(8, 2, leader)

        if hosts.have_links:
            second.cut_link()
            gate.open_to(11)
            time.sleep(2)
            assert max(run.steps) <= 8
            second.restore_link()
            gate.run_to(11, 2, leader)
            assert len(layouts(run)) == 2

            stuck = gate.worker_on(first)
            second.cut_link()
            gate.open_to(14)
            wait_until(lambda: has_ended(stuck), leader)
            second.restore_link()
            gate.run_to(14, 2, leader)
            assert len(layouts(run)) == 3

        second.power_off()
        gate.open_to(20)
        second.power_on()
        torchrun.start(second)
        gate.run_to(20, 2, leader)

        first.power_off()
        second.power_off()
        first.power_on()
        gate.open_to(1000)
        assert Torchrun(hosts, 1, *command).start(first).wait() == 0
    assert layouts(run)[-2:] == [2, 1]
    assert run.record["layouts"][-1]["first_step"] > 10
    assert (run.steps, run.model_bytes) == (alone.steps, alone.model_bytes)


@pytest.mark.slow
def test_restarted_workers_meet_in_a_store_that_torchrun_has_kept(options, gate, alone):
    """Only the second node counts the first restart. After the next, both counts are 1."""
    run = Run(options["output_dir"])
    with Hosts(2) as hosts:
        words = flags(with_own_copies(options, hosts))
        torchrun = Torchrun(hosts, 2, *gate.command, "train", *words, restarts=3)
        nodes = [torchrun.start(host) for host in hosts]
        for restarts, host in enumerate([hosts[1], hosts[0]], 1):
            gate.run_to(4 * restarts, 2, nodes[0])
            gate.worker_on(host).kill()
            wait_until(lambda restarts=restarts: len(layouts(run)) > restarts, nodes[0])
        gate.open_to(1000)
        assert [node.wait() for node in nodes] == [0, 0]
    assert (run.steps, run.model_bytes) == (alone.steps, alone.model_bytes)


@pytest.mark.full
def test_a_sharded_run_on_three_hosts_goes_on_with_two(options, gate, alone):
    run = Run(options["output_dir"])
    with Hosts(3) as hosts:
        changes = {"strategy": "fsdp", "stall_timeout": 2 * STALL_SECONDS}
        words = flags(with_own_copies(options, hosts) | changes)
        command = *gate.command, "train", *words
        torchrun = Torchrun(hosts, "2:3", *command, restarts=3, per_node=2, shared_store=False)
        nodes = [torchrun.start(host) for host in hosts]
        gate.run_to(7, 6, nodes[0])
        hosts[2].power_off()
        gate.open_to(1000)
        assert [node.wait() for node in nodes[:2]] == [0, 0]
    assert layouts(run) == [6, 4]
    assert (run.steps, run.model_bytes) == (alone.steps, alone.model_bytes)
