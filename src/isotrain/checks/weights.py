"""The distance between the weights of two runs, read one tensor at a time."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from safetensors import SafetensorError, safe_open
from torch import Tensor

from isotrain.errors import InputError
from isotrain.runs.checkpoints import Checkpoint
from isotrain.runs.slices import SliceReader
from isotrain.runs.state import WEIGHT
from isotrain.runs.storage import Folder
from isotrain.system.scratch import scratch_folder

Weights = Mapping[str, Callable[[], Tensor]]
_KEY_BIAS = re.compile(r"(key|k_proj|k_lin|c_attn|qkv|qkv_proj|key_value|in_proj)[._]bias$")


@dataclass(frozen=True)
class Distance:
    largest: float
    """Infinite if a tensor is missing from one run, has another shape or holds a NaN."""
    where: str
    root_mean_square: float


def exported(model: Folder, cleanup: ExitStack) -> Weights:
    local = model.local_path or model.download(cleanup.enter_context(scratch_folder()))
    weights: dict[str, Callable[[], Tensor]] = {}
    for path in sorted(local.glob("*.safetensors")):
        try:
            file = cleanup.enter_context(safe_open(path, "pt"))
        except SafetensorError as error:
            raise InputError(
                f"{model / path.name} is damaged: {error}. Remove {model} and run the training "
                "command again to export the model again."
            ) from None
        weights |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
    return weights


def saved(checkpoint: Checkpoint) -> Weights:
    reader = SliceReader(checkpoint)
    return {
        name: partial(reader.read, name, WEIGHT, 0, math.prod(shape))
        for name, shape in reader.shapes.items()
    }


def distance(first: Weights, second: Weights, *, key_biases: bool) -> Distance:
    """Compare two sets of weights. Attention's key biases count only if `key_biases` is true.

    Softmax cancels a key bias, so its gradient is pure rounding error, which Adam magnifies.
    """
    if unpaired := sorted(first.keys() ^ second.keys()):
        return Distance(math.inf, unpaired[0], math.inf)
    largest, where, squares, count = 0.0, "", 0.0, 0
    for name in first:
        one, other = first[name](), second[name]()
        if one.shape != other.shape:
            return Distance(math.inf, name, math.inf)
        gaps = (one.float() - other.float()).abs_().masked_fill_(one == other, 0)
        gaps = gaps.nan_to_num_(math.inf, math.inf)
        if not key_biases and _KEY_BIAS.search(name) and gaps.isfinite().all():
            continue
        if gaps.numel() and (gap := float(gaps.max())) > largest:
            largest, where = gap, name
        squares, count = squares + float(gaps.square_().sum()), count + gaps.numel()
    return Distance(largest, where, math.sqrt(squares / max(count, 1)))
