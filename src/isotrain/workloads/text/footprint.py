"""Count a model's weights, and the bytes that a worker holds whatever the size of its passes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from isotrain.models.fast.output_layer import CHUNK_LOGITS
from isotrain.strategies.blocks import find_blocks
from isotrain.strategies.deepspeed_adapter import BUCKET_ELEMENTS
from isotrain.strategies.optimizer import full_shape

_FP32 = 4
_NF4 = 4.5 / 8
"""Four bits for a weight, and an fp32 scale for every 64."""


class _Sharding(NamedTuple):
    weights: bool = False
    gradients: bool = False
    optimizer: bool = False
    partitions: int = 0
    """DeepSpeed's extra fp32 copies of a worker's share of the trained weights."""


_SHARDING = {
    "zero1": _Sharding(optimizer=True, partitions=2),
    "zero2": _Sharding(gradients=True, optimizer=True, partitions=2),
    "zero3": _Sharding(weights=True, gradients=True, optimizer=True, partitions=1),
    "fsdp": _Sharding(weights=True, gradients=True, optimizer=True),
}
"""Any other strategy is taken to shard nothing."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that decide a worker's memory, apart from the model and the pass."""

    device_type: str
    precision: str
    optimizer: str
    strategy: str
    workers: int
    packed: bool = False
    """Whether the model runs on the fast path."""
    gradient_checkpointing: bool = False
    exact: bool = False

    @property
    def sharding(self) -> _Sharding:
        return _SHARDING.get(self.strategy, _Sharding())

    @property
    def width(self) -> int:
        """The bytes of a frozen weight, and of the operands of a matrix product."""
        return 2 if self.precision == "bf16" else _FP32


class Count(NamedTuple):
    trained: int = 0
    frozen: int = 0
    quantized: int = 0

    def size(self, settings: Settings) -> float:
        return _FP32 * self.trained + settings.width * self.frozen + _NF4 * self.quantized


@dataclass(frozen=True)
class Weights:
    whole: Count
    largest_block: Count = Count()  # noqa: RUF009  # A tuple.
    outside_blocks: Count = Count()  # noqa: RUF009
    largest_trained: int = 0
    vocabulary: int = 0
    """For a language model, the logits of one token."""


def count_weights(model: nn.Module, quantized: Iterable[nn.Parameter] = ()) -> Weights:
    """`model` may be sharded. `quantized` has the weights that are still to be put in 4 bits."""
    small = set(map(id, quantized))

    def count(parameters: Iterable[nn.Parameter]) -> Count:
        totals = [0, 0, 0]
        for p in parameters:
            if p.element_size() == 1:  # The bytes of a matrix that is in 4 bits already.
                totals[2] += round(_size(p) / _NF4)
            else:
                totals[0 if p.requires_grad else 2 if id(p) in small else 1] += _size(p)
        return Count(*totals)

    stock: Any = model
    predicts_tokens = stock.get_output_embeddings() is not None
    blocks = find_blocks(model).values()
    inside = {id(p) for block in blocks for p in block.parameters()}
    return Weights(
        whole=count(model.parameters()),
        largest_block=max((count(b.parameters()) for b in blocks), key=sum, default=Count()),
        outside_blocks=count(p for p in model.parameters() if id(p) not in inside),
        largest_trained=max((_size(p) for p in model.parameters() if p.requires_grad), default=0),
        vocabulary=stock.config.get_text_config().vocab_size if predicts_tokens else 0,
    )


def state_bytes(count: Count, settings: Settings) -> dict[str, int]:
    """A worker's share of the weights, the gradients and the optimiser's state."""
    sharding, fp32 = settings.sharding, _FP32 * count.trained

    def share(size: float, sharded: bool) -> int:
        return math.ceil(size / settings.workers if sharded else size)

    gradients = share(fp32, sharding.gradients)
    if settings.exact and not sharding.gradients:
        gradients += share(fp32, True)  # A micro-batch's gradient, and a share of the step's sum.
    return {
        "weights": share(count.size(settings), sharding.weights),
        "gradients": gradients,
        "optimizer": share(2 * fp32 if settings.optimizer == "adamw" else 0, sharding.optimizer),
    }


def buffer_bytes(weights: Weights, settings: Settings, pass_tokens: int) -> int:
    """Gathered and cast weights, gradients on their way to being summed, and a chunk of logits."""
    sharding, trained = settings.sharding, weights.whole.trained
    halves = settings.precision == "bf16"
    # Autograd makes a gradient before it adds it. Sharded CPU runs showed no such peak beyond the
    # gathered gradients below. No GPU has been measured, so it keeps the margin.
    covered = sharding.weights and settings.device_type == "cpu"
    total: float = 0 if covered else _FP32 * weights.largest_trained
    if settings.packed:  # Only a CPU in fp32 needs no second copy of a chunk.
        chunk = min(CHUNK_LOGITS[settings.device_type], pass_tokens * weights.vocabulary)
        total += (2 if halves or settings.device_type != "cpu" else 1) * _FP32 * chunk
    if sharding.partitions:
        total += _FP32 * sharding.partitions * trained / settings.workers
        total += _FP32 * 2 * min(BUCKET_ELEMENTS[settings.device_type], trained)
    if sharding.weights:
        # The next block arrives while one runs, and the last one's gradients are being summed.
        block, rest = weights.largest_block, weights.outside_blocks
        total += rest.size(settings) + 3 * block.size(settings)
        total += _FP32 * (rest.trained + 2 * block.trained)
    # Autocast keeps a copy of each trained matrix, unless fsdp gathers it in bf16 already.
    gathers_halves = settings.packed and sharding.weights and not sharding.partitions
    if halves and not (gathers_halves or (sharding.weights and settings.gradient_checkpointing)):
        total += 2 * trained
    return int(total)


def checkpoint_bytes(count: Count, settings: Settings) -> int:
    """The copy, in the host's memory, that a worker saves from while training goes on."""
    copies = 3 if settings.optimizer == "adamw" else 1
    return copies * _FP32 * count.trained // settings.workers


def _size(parameter: nn.Parameter) -> int:
    return math.prod(full_shape(parameter))
