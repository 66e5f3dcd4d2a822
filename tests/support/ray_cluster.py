"""A Ray cluster of several nodes on this machine's loopback, which sends nothing off it."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from isotrain.system.overrides import environment
from isotrain.workers.ray.private_node import loopback_environment, make_scratch

REPOSITORY = Path(__file__).parents[2]


class RayCluster:
    """A head with `head_cpus`, to which `add_node` adds. Use it in a `with` block.

    Inside the block this process's environment holds the cluster's token, so this process and
    its children can join at `address`. `ray job submit` also needs `dashboard=True`, the
    `ray[default]` packages, and `dashboard_url`.
    """

    def __init__(self, head_cpus=0, dashboard=False):
        self._head_cpus, self._dashboard = head_cpus, dashboard
        self.nodes = []

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            scratch = make_scratch()
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            cleanup.enter_context(environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
            import_path = filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)])
            settings = {
                **loopback_environment(scratch),
                "PYTHONPATH": os.pathsep.join(import_path),
                "RAY_enable_worker_prestart": "0",
                "RAY_prestart_worker_first_driver": "0",
                # Miss a dead node in about 5 s instead of 20.
                "RAY_health_check_period_ms": "1000",
            }
            self._log = scratch / "cluster.log"
            self._keeper = cleanup.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "tests.support.ray_cluster"],
                    env=os.environ | settings,
                    cwd=scratch,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=cleanup.enter_context(self._log.open("w")),
                    text=True,
                    start_new_session=True,
                )
            )
            self.pid = self._keeper.pid
            port = _free_port()
            self.dashboard_url = f"http://127.0.0.1:{port}"
            self.address, _ = self._start(
                num_cpus=self._head_cpus, include_dashboard=self._dashboard, dashboard_port=port
            )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def add_node(self, cpus=1):
        """Start a node with an isotrain cache of its own, and return it once it has joined."""
        _, pids = self._start(num_cpus=cpus)
        self.nodes.append([psutil.Process(pid) for pid in pids])
        return self.nodes[-1]

    def remove_node(self, node=None):
        """Kill a node (the newest by default) and all its workers, as a power cut would."""
        node = node or self.nodes[-1]
        self.nodes.remove(node)
        _kill([*node, *(child for root in node for child in root.children(recursive=True))])

    def resize(self, nodes):
        """Add or remove one-CPU nodes until there are `nodes` besides the head."""
        while len(self.nodes) > nodes:
            self.remove_node()
        while len(self.nodes) < nodes:
            self.add_node()

    def _start(self, **options):
        print(json.dumps(options), file=self._keeper.stdin, flush=True)
        answer = self._keeper.stdout.readline()
        assert answer, f"A Ray node did not start:\n{self._log.read_text()}"
        return json.loads(answer)


def _keep():
    """Start a node for each line of input. Its end, even by a killed test, ends the cluster."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster = Cluster(enable_token_auth=True)
    try:
        for number, line in enumerate(sys.stdin):
            os.environ["ISOTRAIN_CACHE"] = str(Path.cwd() / f"cache-{number}")
            node = cluster.add_node(**json.loads(line))
            pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
            print(json.dumps([cluster.address, pids]), file=answers, flush=True)
    finally:
        _kill(psutil.Process().children(recursive=True))


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


if __name__ == "__main__":
    _keep()
