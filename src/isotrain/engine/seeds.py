"""Seeds that depend on what is being done, never on who does it."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

NUMERICS_VERSION = 2
"""Raise it when the micro-batch cut or any random draw changes. Older runs resume with a notice."""


def derive(*key: int | str) -> int:
    """A 64-bit seed. Hashed, as torch's CPU generator ignores all but the low 32 bits."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def seed_everything(*key: int | str) -> None:
    """Seed Python's, NumPy's and torch's global generators from `key`."""
    import torch  # The planner derives seeds too, and runs without torch.

    random.seed(derive(*key, "python"))
    np.random.seed(derive(*key, "numpy") % 2**32)
    # Not torch.manual_seed: it visits every backend, which is slow once a micro-batch.
    torch.default_generator.manual_seed(derive(*key, "torch"))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derive(*key, "cuda"))


def seed_pass(seed: int, step: int, micro_batch: int | None, *purpose: str) -> None:
    """Seed the global generators for one forward pass. A filler has no micro-batch."""
    seed_everything(seed, "step", step, micro_batch or 0, *purpose)


def draws_random_numbers(action: Callable[[], object]) -> bool:
    """Run `action`, and say whether it drew from a global generator on the CPU."""
    import torch

    def next_numbers(between: Callable[[], object]) -> tuple[float, ...]:
        seed_everything("probe")
        between()
        return random.random(), np.random.random(), torch.rand(()).item()

    return next_numbers(action) != next_numbers(lambda: None)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
