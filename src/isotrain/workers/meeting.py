"""How workers on several hosts meet in torch's store, before they form a process group."""

import ipaddress
import os
import socket
import time
import uuid

import psutil
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from isotrain.errors import RunError

_POLL_SECONDS = 0.02


def fresh_store(store: Store, rank: int, size: int, seconds: float) -> Store:
    """A part of `store` that no earlier start has written to. All workers call this together.

    torchrun keeps its store across restarts, and each node counts only its own, so nothing that a
    worker is given identifies a start. Instead, each worker posts a random token, and worker 0
    answers that token with a random prefix. What an earlier start left can match neither.
    """
    store, token = PrefixStore("isotrain", store), uuid.uuid4().hex
    deadline = time.monotonic() + seconds

    def pause(missing: int) -> None:
        if time.monotonic() > deadline:
            raise not_started(f"Worker {missing}", seconds)
        time.sleep(_POLL_SECONDS)

    prefix = token
    if rank > 0:
        store.set(f"token-{rank}", token)
        while not store.check([f"answer-{token}"]):
            pause(0)
        prefix = store.get(f"answer-{token}").decode()
    fresh = PrefixStore(prefix, store)
    fresh.set(f"here-{rank}", "")
    for other in range(size):
        while not fresh.check([f"here-{other}"]):
            for late in range(other, size) if rank == 0 else []:
                if store.check([f"token-{late}"]):
                    store.set(f"answer-{store.get(f'token-{late}').decode()}", prefix)
            pause(other)
    return fresh


def not_started(who: str, seconds: float) -> RunError:
    return RunError(
        f"{who} did not start within {seconds:g} s. See the output on the other hosts, or wait "
        "longer with --cluster-timeout."
    )


def choose_interface(store: Store, rank: int, size: int, leader: str) -> None:
    """Unless the user has chosen, make gloo use the interface that reaches the other hosts.

    gloo would listen on whatever the host's name resolves to, which on Debian is loopback. All
    workers call this together. `leader` is the name or address of worker 0's host.
    """
    own = _address_towards(leader)
    store.set(f"address-{rank}", own)
    if is_loopback(own):  # This is the leader's host, so ask the workers that are elsewhere.
        others = (store.get(f"address-{other}").decode() for other in range(size))
        own = next((_address_towards(other) for other in others if not is_loopback(other)), own)
    for name, addresses in psutil.net_if_addrs().items():
        if own in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _address_towards(host: str) -> str:
    """This host's address on the route to `host`. Connecting a datagram socket sends nothing."""
    found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
