"""The hash of the weights, against a reference in plain Python."""

import hashlib
import struct

import numpy as np
import pytest
import torch

from isotrain import RunError
from isotrain.strategies.shards import Shard
from isotrain.strategies.state_hash import sum_state
from isotrain.workers import group

CPU, COLUMNS = torch.device("cpu"), 16381


def reference_hash(weights):
    """As docs/exact.md defines it. `weights` are fp32 arrays by name."""
    columns, rows = [0] * COLUMNS, []
    for name in sorted(weights):
        for position, (bits,) in enumerate(struct.iter_unpack("<I", weights[name].tobytes())):
            if position % COLUMNS == 0:
                rows.append(0)
            rows[-1] += bits
            columns[position % COLUMNS] += bits
    sums = b"".join(struct.pack("<I", total % 2**32) for total in columns + rows)
    return hashlib.sha256(sums).hexdigest()[:32]


def make_weights():
    shapes = {"z": (5, COLUMNS - 3), "a": (2,), "empty": (0, 4), "m": (2, COLUMNS), "scalar": ()}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def hash_of(weights):
    shards = [Shard(name, w.shape, 0, torch.tensor(w)) for name, w in weights.items()]
    return sum_state(shards, CPU, replicated=True).to_host().digest(7)


def test_whole_weights_and_uneven_shards_give_the_references_hash(pool):
    def sharded(_worker):
        shards = []
        for name, values in make_weights().items():
            start, stop = (values.size * n // 3 for n in (group.rank(), group.rank() + 1))
            shards.append(Shard(name, values.shape, start, torch.tensor(values.flat[start:stop])))
        return sum_state(shards, CPU, replicated=False).digest(7)

    assert hash_of(make_weights()) == pool.run(3, sharded) == reference_hash(make_weights())


def test_every_flipped_bit_and_swapped_pair_gives_a_hash_of_its_own():
    hashes = [hash_of(make_weights())]
    for bit in range(32):
        weights = make_weights()
        weights["z"].view(np.uint32)[3, 77] ^= np.uint32(1 << bit)
        hashes.append(hash_of(weights))
    # In one row, in one column, and in two parameters. Opposites differ only in the top bit.
    for name, place in [("z", 1), ("z", COLUMNS), ("m", 0)]:
        for values in [(1.0, -1.0), (-1.0, 1.0)]:
            weights = make_weights()
            weights["z"].flat[0], weights[name].flat[place] = values
            hashes.append(hash_of(weights))
    assert len(set(hashes)) == len(hashes)


def test_a_replica_with_one_flipped_bit_is_named(pool):
    def drift(_worker):
        weights = make_weights()
        weights["m"].view(np.uint32)[0, 0] ^= np.uint32(group.rank() == 0)
        with pytest.raises(RunError) as raised:
            hash_of(weights)
        return str(raised.value)

    assert "After step 7, worker 0 holds other weights than worker 1" in pool.run(3, drift)


def test_it_never_waits_for_the_device():
    shard = Shard("w", (40000,), 5, torch.empty(39000, device="meta"))
    for replicated in (False, True):
        assert sum_state([shard], torch.device("meta"), replicated=replicated).grid.is_meta
