"""Short hashes of batches and tensors. Equal values give equal hashes in every process."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def fingerprint(value: Any) -> int:
    digest = hashlib.sha1(usedforsecurity=False)
    for _, leaf in _leaves(value):
        if isinstance(leaf, Tensor) and leaf.numel():
            dense = leaf.detach().to_dense().cpu().reshape(-1)
            digest.update(
                dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
            )
        elif isinstance(leaf, bytes):
            digest.update(leaf)
        elif isinstance(leaf, str | int | float):
            digest.update(f"{leaf!r},".encode())
        elif hasattr(leaf, "tobytes"):  # Arrays and images.
            digest.update(leaf.tobytes())
    return int.from_bytes(digest.digest()[:8], "little")


def input_rows(arguments: Any) -> list[int]:
    """Return a fingerprint for each row of a model's main input, ignoring padding."""
    tensors: dict[str, Tensor] = {}
    for name, leaf in _leaves(arguments):
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.numel() and not leaf.is_nested:
            tensors.setdefault(name, leaf)
    mask = tensors.pop("attention_mask", None)
    if not tensors:
        return []
    named = (tensors[name] for name in ("input_ids", "pixel_values") if name in tensors)
    main = next(named, next(iter(tensors.values()))).detach().to_dense().cpu()
    values = (main.float() if main.dtype == torch.bfloat16 else main).numpy()
    if mask is not None and mask.shape == main.shape[:2]:
        kept = mask.bool().cpu().numpy()
        return [fingerprint(row[keep]) for row, keep in zip(values, kept, strict=True)]
    return [fingerprint(np.trim_zeros(row.reshape(-1))) for row in values]


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, name)
    elif hasattr(value, "__dataclass_fields__") and hasattr(value, "__dict__"):
        yield from _leaves(vars(value))
    else:
        yield name, value
