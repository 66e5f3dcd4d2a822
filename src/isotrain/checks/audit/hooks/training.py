"""Watch calls of the model, backward passes and optimiser steps, whoever makes them."""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from isotrain.checks.audit.hooks.evaluating import Evaluations
from isotrain.checks.audit.hooks.fingerprints import input_rows
from isotrain.checks.audit.hooks.generators import DrawTracker, torch_generators
from isotrain.checks.audit.hooks.noise import call_without_noise
from isotrain.checks.audit.hooks.patching import Call, wrap
from isotrain.checks.audit.hooks.state import WorkerState
from isotrain.checks.audit.hooks.weights import Weights, parameters_of
from isotrain.checks.audit.observations import MicroBatch
from isotrain.system.overrides import replaced


class Training:
    """The model is the first top-level trainable module that is called with gradients enabled."""

    def __init__(self, state: WorkerState, evaluations: Evaluations) -> None:
        self._state, self._evaluations = state, evaluations
        self._thread = threading.get_ident()
        self._model: nn.Module | None = None
        self._trains_in_eval_mode = False
        self._weights: Weights | None = None
        self._optimizers: list[Optimizer] = []
        """The optimisers made before the first step. Any made later belong to another run."""
        self._stepping: Optimizer | None = None
        self._held: dict[int, list[Tensor]] = {}
        self._awaiting_backward: list[MicroBatch] = []
        self._dropout: DrawTracker | None = None
        self._busy = False

    def install(self) -> None:
        wrap(nn.Module, "__call__", self._call)
        wrap(torch.autograd, "backward", self._backward)
        wrap(Optimizer, "__init__", self._make_optimizer)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            wrap(nn.utils, name, self._clip)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _call(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outermost = not self._busy and threading.get_ident() == self._thread
        # Look through DDP and a LightningModule, which wrap the model only on some layouts.
        if isinstance(module, DistributedDataParallel) or hasattr(type(module), "training_step"):
            outermost = False
        if outermost:
            self._note_call(module, args, kwargs)
            self._busy = self._evaluations.in_model = True
        try:
            if not self._state.probing:
                return call(module, *args, **kwargs)
            output = call_without_noise(call, module, args, kwargs)
            if isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16):
                self._state.trace.low_precision = True
            return output
        finally:
            if outermost:
                self._busy = self._evaluations.in_model = False

    def _note_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        state = self._state
        if self._model is None and torch.is_grad_enabled() and _is_trainable(module):
            self._model, self._trains_in_eval_mode = module, not module.training
        if module is not self._model:
            return
        if not (torch.is_grad_enabled() and (module.training or self._trains_in_eval_mode)):
            if state.trace.steps and not _continues_generation(kwargs):
                rows = input_rows([args, kwargs])
                if not self._repeats_training(rows):
                    self._evaluations.add_batch(rows)
            return

        self._evaluations.close()
        state.note_training()
        if not state.step.micro_batches:
            self._begin_step(module)
        if self._dropout is None:
            state.step.draws |= state.loop_draws.read()
            self._dropout = DrawTracker(torch_generators())
        self._awaiting_backward.append(MicroBatch(input_rows([args, kwargs])))

    def _repeats_training(self, rows: list[int]) -> bool:
        """Whether this call reruns a training batch, say for its accuracy or a reference output."""
        state = self._state
        parts = [*state.trace.steps[-1].micro_batches, *state.step.micro_batches]
        in_loop = state.current_epoch is None or state.feeds_training(state.current_epoch)
        return in_loop and any(part.rows == rows for part in [*parts, *self._awaiting_backward])

    def _begin_step(self, model: nn.Module) -> None:
        state, spec = self._state, self._state.spec
        if self._weights is None:
            self._weights = weights = Weights(model, self._optimizers)
            state.trace.weight_count, state.trace.sharded = weights.count, weights.sharded
            if spec.replay:
                weights.load(spec.replay.weights)
            elif spec.rank == 0 and spec.workers > 1:
                weights.save(spec.weights)
        state.step.weights = state.step.weights or self._weights.fingerprints()

    def _backward(self, backward: Call, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._busy:
            return backward(tensors, *args, **kwargs)
        parts, self._awaiting_backward = self._awaiting_backward, []
        dropout, self._dropout = self._dropout, None
        if parts and dropout:
            parts[0].dropout = dropout.read_starts()
        with replaced(self, "_busy", True):  # Gradient checkpointing calls layers again.
            result = backward(tensors, *args, **kwargs)
        zero_loss = isinstance(tensors, Tensor) and not tensors.detach().any()
        for part in parts:
            part.zero_loss = zero_loss
        if parts and self._weights:
            parts[0].gradient = self._weights.take_own_gradient()
        self._state.step.micro_batches += parts
        self._state.loop_draws.reset()
        return result

    def _make_optimizer(self, make: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        if not self._state.trace.steps:
            self._optimizers.append(optimizer)

    def _clip(self, clip: Call, *args: Any, **kwargs: Any) -> Any:
        self._note_gradient()  # Sample it first, because clipping would hide a wrong scale.
        return clip(*args, **kwargs)

    def _note_gradient(self) -> None:
        step = self._state.step
        if self._state.probing and self._weights and step.gradient is None:
            step.gradient = self._weights.gradient()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._state.trace.steps and optimizer not in self._optimizers:
            self._state.end()
        if self._state.probing:
            self._held[id(optimizer)] = [p.detach().clone() for p in parameters_of(optimizer)]
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._note_gradient()
            return None

        def watched_closure() -> Any:
            loss = closure()
            self._note_gradient()
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": watched_closure}
        return (optimizer, watched_closure, *args[2:]), kwargs

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        state = self._state
        with torch.no_grad():
            held = self._held.pop(id(optimizer), [])
            for parameter, before in zip(parameters_of(optimizer), held, strict=False):
                parameter.copy_(before)
        if self._stepping is None:
            self._stepping = optimizer
            if optimizer not in self._optimizers:  # It was copied or unpickled.
                self._optimizers.append(optimizer)
        if optimizer is not self._stepping:
            return
        if self._weights and not self._weights.updated_by(optimizer):
            state.step.gradient = None  # The optimiser updates flat copies, as in ZeRO.
        rates = (group.get("lr") for group in optimizer.param_groups)
        state.step.learning_rates = [float(rate) for rate in rates if rate is not None]
        state.close_step()
        if self._weights and not state.probing:
            self._weights.stop_sampling()


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _continues_generation(kwargs: dict[str, Any]) -> bool:
    cache = kwargs.get("past_key_values")
    return cache is not None and hasattr(cache, "get_seq_length") and cache.get_seq_length() > 0
