import sys

import psutil
import pytest

from tests.support.hosts import Hosts
from tests.support.runs import wait_until

SERVER = """
import socket, sys
server = socket.create_server((sys.argv[1], int(sys.argv[2])))
print("listening", flush=True)
while True:
    server.accept()
"""
CLIENT = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 1)"


def printed(host, script):
    program = host.start("sh", "-c", script)
    assert program.wait() == 0, program.output
    return program.output.split()


def test_hosts_have_their_own_files_and_leave_nothing_behind():
    with Hosts(2) as hosts:
        for host, word in zip(hosts, ["one", "two"], strict=True):
            printed(host, f"echo {word} > file; mkdir $ISOTRAIN_CACHE; cp file $ISOTRAIN_CACHE")
        assert [(host.folder / "file").read_text() for host in hosts] == ["one\n", "two\n"]
        assert [(host.cache / "file").read_text() for host in hosts] == ["one\n", "two\n"]
        hosts[1].start("sleep", 600)
        wait_until(lambda: "sleep" in [process.name() for process in hosts[1].processes()])
        started = hosts[1].processes()
    assert psutil.wait_procs(started, timeout=30)[1] == []
    assert not hosts.root.exists()


def test_hosts_reach_each_other_only_and_not_over_a_cut_link():
    interfaces = psutil.net_if_addrs()
    with Hosts(2) as hosts, Hosts(2) as others:
        if not hosts.have_links:
            pytest.skip("hosts on loopback have no links")
        first, second = hosts
        assert psutil.net_if_addrs() == interfaces
        assert printed(second, "hostname; ip route | cut -d' ' -f1") == ["host-b", "192.0.2.0/24"]
        server = first.start(sys.executable, "-c", SERVER, first.address, 7000)
        server.wait_for("listening")

        def connects(host):
            return host.start(sys.executable, "-c", CLIENT, first.name, 7000).wait() == 0

        assert connects(second)
        assert not connects(others[1])
        second.cut_link()
        assert not connects(second)
        second.restore_link()
        assert connects(second)
        second.power_off()
        second.power_on()
        assert connects(second)
