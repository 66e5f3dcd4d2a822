"""A Ray cluster on the test hosts. Its nodes keep the settings that stop outside requests."""

import sys
import threading
from pathlib import Path

RAY = Path(sys.executable).with_name("ray")
_STORE_BYTES = 200 * 2**20
_SETTINGS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}


class RayOnHosts:
    """A head without CPUs on the first host, to which `join` adds. It ends with the hosts."""

    def __init__(self, hosts, job_server=False):
        self.head, port, jobs_port = hosts[0], hosts.free_port(), hosts.free_port()
        self.address = f"{self.head.address}:{port}"
        self.jobs_url = f"http://{self.head.address}:{jobs_port}"
        server = [f"--dashboard-host={self.head.address}", f"--dashboard-port={jobs_port}"]
        head = self.head.start(
            *(RAY, "start", "--head", "--block", "--num-cpus=0", "--disable-usage-stats"),
            *(f"--node-ip-address={self.head.address}", f"--port={port}"),
            *(f"--object-store-memory={_STORE_BYTES}", "--min-worker-port=0"),
            *("--max-worker-port=0", f"--dashboard-agent-listen-port={hosts.free_port()}"),
            *(f"--include-dashboard={job_server}", *(server if job_server else [])),
            **_SETTINGS,
        )
        head.wait_for("--block")

    def join(self, host, **variables):
        """Start a node with one CPU on `host`, and return its program."""
        command = sys.executable, "-m", __name__, self.address, host.address
        node = host.start(*command, **_SETTINGS, **variables)
        node.wait_for("joined")
        return node


def _be_a_node(head, address):
    """`ray start --address` needs the setting under which Ray looks for a route to the internet.

    So this starts a node as `ray.cluster_utils` does, which can't join another host's head.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
    size = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": _STORE_BYTES}
    node = Node(RayParams(gcs_address=head, node_ip_address=address, **ports, **size))
    print(f"{node.node_id} joined", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    _be_a_node(*sys.argv[1:])
