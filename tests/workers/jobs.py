"""Jobs and checks that the tests of every launcher share."""

import os
import signal
import time

import psutil

from isotrain.errors import InputError, StoppedError


def total_of(value):
    import torch
    import torch.distributed as dist

    tensor = torch.tensor([float(value)])
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor.item()


def describe(worker):
    import torch

    print(f"printed by worker {worker.rank}")
    for count in range(3):
        worker.emit((worker.rank, count))
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "ACCELERATE_USE_CPU"]
    return {
        "sum": total_of(worker.rank + 1),
        "threads": torch.get_num_threads(),
        "environment": [os.environ.get(name) for name in names],
    }


def last_worker_raises(worker):
    total_of(0)
    if worker.rank == worker.world_size - 1:
        raise ValueError("row 7 is bad")
    total_of(0)


def refuse(worker):
    raise InputError("no such column")


def run_until_stopped(worker):
    worker.emit(os.getpid())
    while not total_of(worker.stop_requested()):
        time.sleep(0.02)
    raise StoppedError("wound up")


def last_worker_dies_once(marker, worker):
    first_try = not marker.exists()
    total_of(0)
    if first_try and worker.rank == worker.world_size - 1:
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return total_of(1)


def load_squarer(device):
    """Item 0 is slow, -1 is bad input, and each result says which load produced it."""
    load = (os.getpid(), time.monotonic_ns())

    def square(item):
        time.sleep(0.5 if item == 0 else 0.01)
        if item == -1:
            raise InputError("line 9 is bad")
        return item * item, load

    return square


def check_streams_in_order(apply, count=40, most_ahead=16):
    """Check `apply(items)` with `load_squarer`'s function, and return the loads that it used."""
    taken, loads = [], set()

    def items():
        for item in range(count):
            taken.append(item)
            yield item

    squares = []
    for square, load in apply(items()):
        assert len(taken) - len(squares) <= most_ahead
        squares.append(square)
        loads.add(load)
    assert squares == [item * item for item in range(count)]
    return loads


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def survivors(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]
