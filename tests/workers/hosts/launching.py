import shutil
import sys


class Torchrun:
    """torchrun's multi-node form, which meets on the first of `hosts`."""

    def __init__(self, hosts, nodes, *words, restarts=0, per_node=1, shared_store=True):
        self._head, self._words = hosts[0], words
        self._options = [
            *(f"--nnodes={nodes}", f"--nproc-per-node={per_node}", f"--max-restarts={restarts}"),
            *("--rdzv-backend=c10d", "--rdzv-id=test"),
            f"--rdzv-endpoint={self._head.name}:{hosts.free_port()}",
        ]
        self._variables = {} if shared_store else {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        self._have_names = hosts.have_links

    def start(self, host):
        # With its default of 60 s, torchrun may give up before a cut link is back.
        options, meeting = self._options, "--rdzv-conf=read_timeout=300"
        if not self._have_names:
            meeting += f",is_host={host is self._head}"
            options = [*options, f"--local-addr={host.address}"]
        program = sys.executable, "-m", "torch.distributed.run"
        return host.start(*program, *options, meeting, *self._words, **self._variables)


def with_own_copies(options, hosts):
    """Put the model and the data in each host's working folder, and name them relative to it."""
    for host in hosts:
        shutil.copytree(options["model"], host.folder / "model")
        shutil.copy(options["train_data"], host.folder / "rows.jsonl")
    return options | {"model": "model", "train_data": "rows.jsonl"}
