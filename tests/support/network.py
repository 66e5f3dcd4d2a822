"""Keep child processes off the network, and see what they tried and what they listen on."""

import ipaddress
import os
import sys
from pathlib import Path

import psutil

# Every Python process imports this first. It sees Python's sockets, not those of compiled code.
_HOOK = """\
import ipaddress, sys

RECORD = {record!r}
ALLOWED = {allowed!r}


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", *ALLOWED)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified or str(address) in ALLOWED


def hook(event, arguments):
    if not event.startswith("socket."):
        return
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    elif event == "socket.getnameinfo":
        host = arguments[0][0]
    else:
        return
    if isinstance(host, (str, bytes)) and not is_local(host):
        with open(RECORD, "a") as record:
            record.write(f"{{event}} {{host}} by {{sys.argv[:1]}}\\n")
        raise PermissionError(f"the test blocked {{event}} to {{host}}")


def checked(name):
    # These resolve a host name before they raise their own audit event.
    original = getattr(socket.socket, name)

    def method(self, *arguments):
        hook("socket.connect", (self, arguments[-1]))
        return original(self, *arguments)

    return method


sys.addaudithook(hook)

import socket

for name in ("connect", "connect_ex", "sendto"):
    setattr(socket.socket, name, checked(name))
"""


class NetworkGuard:
    """Blocks and records each connection, datagram and name look-up that would leave loopback."""

    def __init__(self, folder, allowed=()):
        """`allowed` has the names and addresses of the test's own hosts."""
        self._folder = Path(folder) / "network-guard"
        self._folder.mkdir(parents=True)
        self._record = self._folder / "attempts.txt"
        self._record.touch()
        hook = _HOOK.format(record=str(self._record), allowed=tuple(allowed))
        (self._folder / "sitecustomize.py").write_text(hook)

    def environment(self, base=None):
        """`base`, by default this process's environment, with the hook added for children."""
        base = dict(os.environ if base is None else base)
        paths = [str(self._folder), *filter(None, [base.get("PYTHONPATH")])]
        return base | {"PYTHONPATH": os.pathsep.join(paths)}

    def attempts(self):
        return self._record.read_text().splitlines()

    def attempts_besides_torchruns(self):
        """torchrun itself looks this machine's name up, and does without when the guard refuses."""
        return [
            line
            for line in self.attempts()
            if not (line.startswith("socket.gethostbyaddr") and "distributed/run.py" in line)
        ]


def process_tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def listening_sockets(pid):
    """(process name, address, port) for each port open in a process or its descendants."""
    found = set()
    for process in process_tree(pid):
        try:
            for socket in process.net_connections("inet"):
                unconnected_udp = socket.status == psutil.CONN_NONE and not socket.raddr
                if socket.laddr and (socket.status == psutil.CONN_LISTEN or unconnected_udp):
                    found.add((process.name(), socket.laddr.ip, socket.laddr.port))
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            continue
    return sorted(found)


def beyond_loopback(sockets):
    def is_loopback(host):
        address = ipaddress.ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    return [socket for socket in sockets if not is_loopback(socket[1])]


def loopback_torchrun(workers, folder):
    """A torchrun command line, and the variables it needs, that open no port beyond loopback.

    By default torchrun's own store listens on every interface, so this one meets in a file.
    """
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        f"--rdzv-endpoint={Path(folder) / 'rendezvous'}",
        f"--log-dir={Path(folder) / 'torchrun-logs'}",
    ]
    return command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
