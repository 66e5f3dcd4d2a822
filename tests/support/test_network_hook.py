import subprocess
import sys

from tests.support.network import NetworkGuard, beyond_loopback

# The events are raised by hand, so that nothing is sent even if the guard is broken.
SCRIPT = """
import socket, sys
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
for event, *arguments in [
    ("socket.connect", None, ("192.0.2.1", 80)),
    ("socket.sendto", None, ("192.0.2.2", 53)),
    ("socket.getaddrinfo", "nowhere.invalid", 80, 0, 0, 0),
]:
    try:
        sys.audit(event, *arguments)
    except PermissionError:
        print("blocked")
"""


def test_the_guard_blocks_and_records_all_but_loopback(tmp_path):
    guard = NetworkGuard(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=guard.environment())
    assert output.split() == [b"blocked"] * 3
    hosts = [attempt.split()[1] for attempt in guard.attempts()]
    assert hosts == ["192.0.2.1", "192.0.2.2", "nowhere.invalid"]


def test_a_socket_on_every_interface_is_beyond_loopback():
    sockets = [("a", host, 1) for host in ["127.0.0.1", "::1", "::ffff:127.0.0.1", "::", "0.0.0.0"]]
    assert beyond_loopback(sockets) == sockets[3:]
