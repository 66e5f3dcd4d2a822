"""Several hosts on this machine, on a network that leads nowhere else.

    with Hosts(2) as hosts:
        first, second = hosts
        program = second.start("hostname")
        assert program.wait() == 0 and program.output == "host-b\\n"

A host is a set of Linux namespaces: it has its own address, name and processes, and its own cache
and working folder at the same paths as the others. The rest of the file system is shared. The
namespaces have no names, and end with the process that made them, even if it is killed.

Where namespaces can't be made, or with ISOTRAIN_TEST_HOSTS=loopback, a host is only a folder and
some processes on loopback, with no link to cut. ISOTRAIN_TEST_HOSTS=namespaces rules that out.
"""

import contextlib
import functools
import itertools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from isotrain.workers.machine import LOOPBACK_COLLECTIVES
from isotrain.workers.ray.private_node import loopback_environment, make_scratch
from tests.support.network import NetworkGuard

REPOSITORY = Path(__file__).parents[2]
_SUBNET = "192.0.2"  # Reserved for examples, and so nobody's address.
_NAMESPACES = ("--net", "--uts", "--mount", "--pid")
# A host's first process. It reaps orphans, and the kernel ends the others when it ends.
_INIT = """
import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("ready", flush=True)
sys.stdin.read()
"""


@functools.cache
def has_namespaces():
    if choice := os.environ.get("ISOTRAIN_TEST_HOSTS"):
        return {"namespaces": True, "loopback": False}[choice]
    links = "ip link add type bridge && ip link add type veth"
    trial = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "sh", "-c", links]
    return bool(shutil.which("unshare")) and not subprocess.run(trial, check=False).returncode


class Hosts:
    """Leaving its `with` block fails if a Python process tried to reach any other address."""

    def __init__(self, count):
        self._count, self.have_links = count, has_namespaces()

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            self.root = make_scratch()  # Short, for the sake of Ray's sockets.
            cleanup.callback(shutil.rmtree, self.root, ignore_errors=True)
            kind = _NamespacedHost if self.have_links else Host
            self._hosts = [kind(self, number) for number in range(self._count)]
            known = [word for host in self for word in (host.name, host.address)]
            self.guard = NetworkGuard(self.root, known)
            self.ray_token = secrets.token_hex(32)
            if self.have_links:
                self.switch = _Namespaces("ip link add switch up type bridge")
                cleanup.callback(self.switch.end)
            for host in self:
                cleanup.callback(host.power_off)
                host.power_on()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind, *_):
        with self._cleanup:
            if kind is not None:
                for program in (program for host in self for program in host.programs):
                    print(f"\n--- {program}")
            assert self.guard.attempts() == []

    def __getitem__(self, index):
        return self._hosts[index]

    def free_port(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]


class Host:
    """A host on loopback. `folder` is its working folder, as the test sees it."""

    def __init__(self, hosts, number):
        self._hosts, self._number, self._letter = hosts, number, "abcdefgh"[number]
        self.name, self.address = socket.gethostname(), "127.0.0.1"
        self._disk = self._mounted_at = hosts.root / "disks" / self._letter
        self.folder, self.cache = self._disk / "work", self._disk / "cache"
        self.folder.mkdir(parents=True)
        self.programs = []

    def start(self, *command, **variables):
        """Start a program in the host's working folder."""
        log = self._hosts.root / f"{self._letter}-{len(self.programs)}.log"
        inside = ["env", f"--chdir={self._mounted_at / 'work'}", *map(str, command)]
        program = Program(self._entering(inside), self.environment() | variables, log)
        self.programs.append(program)
        return program

    def processes(self):
        return [process for program in self.programs for process in program.processes()]

    def power_on(self):
        """The host's files are as they were, and it has no processes."""

    def power_off(self):
        """End every process at once."""
        for program in self.programs:
            program.kill()

    def _entering(self, command):
        return command

    def environment(self):
        # Every process has the settings that keep Ray from making outside requests.
        quiet = {
            name: value.replace(str(self._disk), str(self._mounted_at))
            for name, value in loopback_environment(self._disk).items()
        }
        own = {
            "ISOTRAIN_CACHE": str(self._mounted_at / "cache"),
            "TMPDIR": str(self._mounted_at),
            "PYTHONPATH": str(REPOSITORY),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._hosts.ray_token,
        }
        variables = self._hosts.guard.environment(os.environ | quiet | own)
        return {name: v for name, v in variables.items() if name not in LOOPBACK_COLLECTIVES}


class _NamespacedHost(Host):
    def __init__(self, hosts, number):
        super().__init__(hosts, number)
        self.name, self.address = f"host-{self._letter}", f"{_SUBNET}.{number + 1}"
        self._mounted_at = hosts.root / "own"
        self._mounted_at.mkdir(exist_ok=True)
        self._namespaces = None

    def cut_link(self):
        """Drop every packet to and from the host, without a word to either side."""
        self._hosts.switch.run(f"ip link set {self.name} nomaster")

    def restore_link(self):
        self._hosts.switch.run(f"ip link set {self.name} master switch up")

    def processes(self):
        orphans = self._namespaces.init.children(recursive=True) if self._namespaces else []
        return [*super().processes(), *orphans]

    def power_on(self):
        # As on Debian, a host's own name resolves to loopback. No name is looked up elsewhere.
        names = [f"{'127.0.1.1' if h is self else h.address} {h.name}" for h in self._hosts]
        files = {
            "hosts": "\n".join(["127.0.0.1 localhost", *names]),
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files",
            "resolv.conf": "nameserver 127.0.0.1",
        }
        for name, text in files.items():
            (self._disk / name).write_text(text + "\n")
        self._namespaces = _Namespaces(
            f"hostname {self.name}",
            f"mount --bind {self._disk} {self._mounted_at}",
            *(f"mount --bind {self._disk / name} /etc/{name}" for name in files),
            f"mount -t tmpfs hidden {self._disk.parent}",
        )
        peer = f"eth0 address 02:00:00:00:00:0{self._number + 1} netns {self._namespaces.init.pid}"
        self._hosts.switch.run(f"ip link add {self.name} type veth peer name {peer}")
        self._namespaces.run(
            f"ip link set lo up && ip address add {self.address}/24 dev eth0 && ip link set eth0 up"
        )
        self.restore_link()

    def power_off(self):
        """The link goes first, so that no other host hears of its connections closing."""
        namespaces, self._namespaces = self._namespaces, None
        if namespaces:
            try:
                self._hosts.switch.run(f"ip link delete {self.name}")
            finally:
                namespaces.end()
        super().power_off()

    def _entering(self, command):
        return ["nsenter", f"--target={self._namespaces.init.pid}", *_NAMESPACES, *command]


class _Namespaces:
    def __init__(self, *setup):
        script = " && ".join([*setup, 'exec "$@"'])
        self._keeper = subprocess.Popen(
            [
                *("unshare", *_NAMESPACES, "--kill-child", "--mount-proc"),
                *("sh", "-c", script, "sh", sys.executable, "-I", "-S", "-c", _INIT),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline(), f"Could not set up a host with: {script}"
        [self.init] = psutil.Process(self._keeper.pid).children()

    def run(self, script):
        command = ["nsenter", f"--target={self.init.pid}", "--net", "sh", "-c", script]
        subprocess.run(command, check=True)

    def end(self):
        self._keeper.communicate()  # Closes its input.


class Program:
    """A program on a host. `output` is all that it has printed so far."""

    def __init__(self, command, environment, log):
        self._log = log
        with log.open("wb") as file:
            self._process = psutil.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self.poll = self._process.poll

    def __str__(self):
        return f"{self._log.stem} (status {self.poll()}):\n{self.output[-6000:]}"

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, seconds=600):
        return self._process.wait(seconds)

    def wait_for(self, text, seconds=600):
        deadline = time.monotonic() + seconds
        while (running := self.poll() is None) and text not in self.output:
            assert time.monotonic() < deadline, f"No {text!r} from {self}"
            time.sleep(0.05)
        assert running or text in self.output, f"No {text!r} from {self}"

    def communicate(self):
        """For `wait_until`, which shows this if the program ends too early."""
        return str(self)

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.poll() is None:
                return [self._process, *self._process.children(recursive=True)]
        return []

    def kill(self):
        for action, process in itertools.product(("suspend", "kill"), self.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()
        self.wait()
