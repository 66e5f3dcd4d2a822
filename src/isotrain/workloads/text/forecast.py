"""Estimate a worker's peak memory for a run, from a model that has no weights."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from isotrain.config.commands import TrainOptions
from isotrain.config.resolved import EXACT_CUT_TOKENS, FIXED_CUT_TOKENS, NO_PLAN
from isotrain.engine.order import Draw, Indices
from isotrain.engine.plan import Budget, Sharing, pass_tokens, plan_step
from isotrain.models.building import Architecture, Loaded
from isotrain.models.fast import depends_on_longest_row
from isotrain.models.fast.families import family_of
from isotrain.workloads.text.examining import rows_likely_interact
from isotrain.workloads.text.footprint import (
    Settings,
    Weights,
    buffer_bytes,
    checkpoint_bytes,
    count_weights,
    state_bytes,
)
from isotrain.workloads.text.sizing import fitting_tokens, fixed_bytes, token_bytes
from isotrain.workloads.text.workload import adapt

MIB, GIB = 2**20, 2**30

HOST_RUNTIME = 450 * MIB
"""A process that has imported torch's CPU build and transformers, and has run a step."""
_SHARDED_HOST_RUNTIME = 370 * MIB
"""The same for a forked worker that returns freed memory at once, as sharding ones do."""
_CUDA_RUNTIME, _NCCL_RUNTIME, _CUDA_SLACK = 768 * MIB, 512 * MIB, 0.05
"""The CUDA context with cuBLAS, NCCL's buffers, and the share that the allocator can't use."""
_SLOW_CPU_FLOPS = 20e9


@dataclass(frozen=True)
class Machine:
    device_type: str
    supports_bf16: bool
    memory_bytes: int
    """The memory of one GPU, or what is left for CPU workers."""
    shared: bool
    """Whether all workers draw on the same memory."""

    def bytes_for_each(self, workers: int) -> int:
        return self.memory_bytes // workers if self.shared else self.memory_bytes


@dataclass(frozen=True)
class Steps:
    samples: list[Indices]
    """The lengths of the rows in the run's largest steps."""
    total: int
    per_epoch: int


class Outline(NamedTuple):
    """A model as a recipe would train it, without weights."""

    model: Any
    weights: Weights
    packed: bool


class Estimate(NamedTuple):
    parts: dict[str, int]
    available_bytes: int
    pass_tokens: int
    settings: Settings
    weights: Weights

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.available_bytes


class Forecaster:
    """Estimates one task on one machine, under any options that leave its data as it is."""

    def __init__(self, architecture: Architecture, steps: Steps, machine: Machine) -> None:
        self._architecture, self._steps, self.machine = architecture, steps, machine
        self._outlines: dict[tuple[object, ...], Outline] = {}

    def outline(self, options: TrainOptions) -> Outline:
        key = options.lora_rank, options.quantize
        if key not in self._outlines:
            self._outlines[key] = _outline(self._architecture, options)
        return self._outlines[key]

    def fixed_tokens(self, options: TrainOptions) -> int | None:
        """The limit on a pass, if the run's cut is expected to be part of its recipe."""
        if options.exact or rows_likely_interact(self.outline(options).model):
            default = EXACT_CUT_TOKENS if options.exact else FIXED_CUT_TOKENS
            return options.micro_batch_tokens or default[self.machine.device_type]
        return None

    def estimate(self, options: TrainOptions) -> Estimate:
        model, weights, packed = self.outline(options)
        settings = replace(settings_of(options, self.machine), packed=packed)
        available = self.machine.bytes_for_each(settings.workers)
        budget, sharing = self._cut(options, settings, available)
        passes = (_largest_pass(each, budget, settings, sharing) for each in self._steps.samples)
        tokens, row_length = max(passes)

        parts = state_bytes(weights.whole, settings)
        parts["activations"] = tokens * token_bytes(model, settings, row_length)
        parts["buffers"] = buffer_bytes(weights, settings, tokens)
        if settings.device_type == "cpu":
            if self._saves_on_the_way(options, weights):
                parts["checkpoint"] = checkpoint_bytes(weights.whole, settings)
            if (excess := self._loading(options, weights, settings) - sum(parts.values())) > 0:
                parts["loading"] = excess
        parts["runtime"] = _runtime(settings, sum(parts.values()))
        return Estimate(parts, available, tokens, settings, weights)

    def _cut(
        self, options: TrainOptions, settings: Settings, available: int
    ) -> tuple[Budget, Sharing]:
        """How the workers would cut their steps into passes."""
        model, weights, packed = self.outline(options)
        if tokens := self.fixed_tokens(options):
            return Budget(tokens, options.min_micro_batches), Sharing(
                packed=packed, exact=options.exact
            )
        if (tokens := options.micro_batch_tokens) is None:
            fixed = fixed_bytes(weights, settings)
            free = available - _runtime(settings, fixed) - fixed
            longest = max(int(lengths.max()) for lengths in self._steps.samples)
            tokens = fitting_tokens(
                free, token_bytes(model, settings, longest), settings.device_type
            )
        return Budget(tokens), Sharing(free_cut=True, packed=packed)

    def _saves_on_the_way(self, options: TrainOptions, weights: Weights) -> bool:
        """Whether a checkpoint is likely before the last step, whose own needs no copy."""
        steps = self._steps
        best = options.best_metric or options.early_stopping
        intervals = [options.save_steps, best and (options.eval_steps or steps.per_epoch)]
        tokens = steps.total * float(np.mean([lengths.sum() for lengths in steps.samples]))
        seconds = 6 * sum(weights.whole) * tokens / _SLOW_CPU_FLOPS
        return any(n and n < steps.total for n in intervals) or seconds > 60 * options.save_minutes

    def _loading(self, options: TrainOptions, weights: Weights, settings: Settings) -> int:
        """The model's files stay mapped until all of it has been copied from them."""
        stored = getattr(self._architecture.config, "dtype", None)
        mapped = 0 if options.from_scratch else sum(weights.whole) * getattr(stored, "itemsize", 4)
        return mapped + state_bytes(weights.whole, settings)["weights"]


def settings_of(options: TrainOptions, machine: Machine) -> Settings:
    return Settings(
        device_type=machine.device_type,
        precision=options.precision or ("bf16" if machine.supports_bf16 else "fp32"),
        optimizer=options.optimizer,
        strategy=options.strategy,
        workers=options.worker_range[0],  # An elastic run must fit on its fewest workers.
        gradient_checkpointing=options.gradient_checkpointing,
        exact=options.exact,
    )


def _outline(architecture: Architecture, options: TrainOptions) -> Outline:
    stock, plan = architecture.shapes(), NO_PLAN
    packed = family_of(stock) is not None and not depends_on_longest_row(stock.config)
    quantized: list[nn.Parameter] = []
    if options.lora_rank:
        from isotrain.models.lora_targets import plan_layers

        plan = plan_layers(stock, options)
    model = adapt(Loaded(stock), options, plan)
    if options.quantize:
        from isotrain.models.quantization import quantized_layers

        quantized = [layer.weight for layer in quantized_layers(model).values()]
    return Outline(model, count_weights(model, quantized), packed)


def _largest_pass(
    lengths: Indices, budget: Budget, settings: Settings, sharing: Sharing
) -> tuple[int, int]:
    """The tokens in a step's largest pass, and the width of its typical token's attention."""
    rows = np.arange(len(lengths))
    shares = plan_step(Draw(rows, rows), lengths, budget, settings.workers, sharing)

    def measure(own: Indices) -> tuple[int, int]:
        # Attention pads groups of rows to their longest. A CPU's groups are small.
        tight = sharing.packed and settings.device_type == "cpu"
        width = np.square(own).sum() // own.sum() if tight else own.max()
        return pass_tokens(own, packed=sharing.packed), int(width)

    return max(measure(lengths[each.places]) for share in shares for each in share)


def _runtime(settings: Settings, allocated: int) -> int:
    if settings.device_type == "cpu":
        shards = settings.sharding.optimizer and settings.workers > 1
        return _SHARDED_HOST_RUNTIME if shards else HOST_RUNTIME
    return _CUDA_RUNTIME + _NCCL_RUNTIME * (settings.workers > 1) + int(_CUDA_SLACK * allocated)
