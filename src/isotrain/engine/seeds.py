"""Seeds derived from the work (such as the step, row or micro-batch), never from the worker."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import numpy.random  # Import it up front, because this import swallows a KeyboardInterrupt.
from numpy.typing import ArrayLike, NDArray

NUMERICS_VERSION = 3
"""Increase it when micro-batching or any random draw changes. Older runs resume with a notice."""
EXACT_NUMERICS_VERSION = NUMERICS_VERSION + 1
"""That of exact runs, which also changes with the rounding of their sums."""


def derive(*key: int | str) -> int:
    """A 64-bit seed. `key` is hashed, because torch's CPU generator uses only the low 32 bits."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scrambled(seeds: ArrayLike, counters: ArrayLike) -> NDArray[np.uint64]:
    """For each seed, the random numbers at `counters` in its sequence, by SplitMix64."""
    steps = np.asarray(counters, np.uint64) + np.uint64(1)
    bits = np.asarray(seeds, np.uint64) + steps * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def seed_everything(*key: int | str) -> None:
    """Seed Python's, NumPy's and torch's global generators from `key`."""
    import torch  # The planner derives seeds too, and runs without torch.

    random.seed(derive(*key, "python"))
    numpy.random.seed(derive(*key, "numpy") % 2**32)
    # torch.manual_seed visits every backend, which is too slow to do for each micro-batch.
    torch.default_generator.manual_seed(derive(*key, "torch"))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derive(*key, "cuda"))


def seed_pass(seed: int, step: int, micro_batch: int | None, *purpose: str) -> None:
    """Seed the global generators for one forward pass. `micro_batch` is None for a filler."""
    seed_everything(seed, "step", step, micro_batch or 0, *purpose)


def draws_random_numbers(action: Callable[[], object]) -> bool:
    """Run `action`, and say whether it drew from a global generator on the CPU."""
    return numbers_after(action) != numbers_after(lambda: None)


def numbers_after(action: Callable[[], object]) -> tuple[float, ...]:
    """Seed the generators and run `action`. The result tells how much it drew on the CPU."""
    import torch

    seed_everything("probe")
    action()
    return random.random(), numpy.random.random(), torch.rand(()).item()


@contextmanager
def generators_restored() -> Iterator[None]:
    """Restore Python's, NumPy's and torch's global generators when the block ends."""
    import torch

    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
