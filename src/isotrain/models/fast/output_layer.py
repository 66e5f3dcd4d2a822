"""Compute a language model's logits and cross-entropy in chunks, so the full logits never exist."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from isotrain.engine.feed import to_device
from isotrain.models.fast.products import product
from isotrain.system.overrides import replaced

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
_COLUMNS = {"cpu": 2**11, "cuda": 2**30}
"""The logits of a token that one product computes. A CPU slows once the result leaves its cache."""


class NextTokenLoss:
    @staticmethod
    def suits(model: Any) -> bool:
        layer = _plain_layer(_output_layer(model))
        return type(layer) is nn.Linear and layer.bias is None

    def __init__(self, model: Any, undo: ExitStack) -> None:
        self.body, self._head = model.base_model, _output_layer(model)
        cap = None
        if model.config.model_type in ("gemma2", "gemma3_text"):
            cap = model.config.final_logit_softcapping
        # Replace the layer's forward, because FSDP and ZeRO-3 gather its weight only for that call.
        undo.enter_context(replaced(self._head, "forward", partial(_forward, self._head, cap)))

    def __call__(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss. `states[i]` is the hidden state that predicts `targets[i]`."""
        return self.with_parts(states, targets)[0]

    def with_parts(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and each target's loss, which has no gradient."""
        loss, parts = self._head(states, targets)
        return loss, parts

    def each(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return each target's loss with a gradient, for a loss that is not simply their sum."""
        losses: Tensor = self._head(states, targets, summed=False)
        return losses


def _output_layer(model: Any) -> Any:
    """The linear layer or, if some tokens' rows are trained, peft's layer that holds them."""
    return getattr(model.lm_head, "token_adapter", model.lm_head)


def _plain_layer(layer: Any) -> Any:
    return layer.base_layer if hasattr(layer, "trainable_tokens_delta") else layer


def _forward(
    layer: Any, cap: float | None, states: Tensor, targets: Tensor, *, summed: bool = True
) -> Any:
    weight = trained = _plain_layer(layer).weight
    tokens = None
    if layer is not _plain_layer(layer):
        trained = layer.trainable_tokens_delta["default"]
        tokens = to_device(torch.tensor(layer.token_indices["default"]), weight.device)
        weight = weight.detach().index_copy(0, tokens, trained.detach().to(weight.dtype))
    device_type, dtype = "cpu" if states.is_cpu else "cuda", weight.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    apply: Any = (_SummedLoss if summed else _TokenLosses).apply
    job = _Job(targets, tokens, cap, dtype, torch.is_grad_enabled())
    with torch.autocast(device_type, enabled=False):
        return apply(states, trained, weight, job)


@dataclass(frozen=True)
class _Job:
    targets: Tensor
    tokens: Tensor | None
    """If given, only these rows of the weight are trained."""
    cap: float | None
    dtype: torch.dtype
    training: bool

    def chunks(
        self, states: Tensor, matrix: Tensor, *, gradients: bool
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Yield each chunk's states, its log-likelihoods, and its loss's gradient by the logits."""
        kind, targets, cap = "cpu" if states.is_cpu else "cuda", self.targets, self.cap
        count = max(1, -(-len(targets) * len(matrix) // CHUNK_LOGITS[kind]))
        buffer = states.new_empty(-(-len(targets) // count), len(matrix), dtype=torch.float32)
        pieces = zip(states.to(self.dtype).chunk(count), targets.chunk(count), strict=True)
        for rows, wanted in pieces:
            logits, width = buffer[: len(rows)], _COLUMNS[kind]
            for columns, part in zip(logits.split(width, 1), matrix.split(width), strict=True):
                columns.copy_(product(rows, part))
            capped = None if cap is None else logits.div_(cap).tanh_()
            logits = logits if capped is None or cap is None else capped * cap
            torch.log_softmax(logits, -1, out=logits)
            log_likelihoods = logits.gather(1, wanted[:, None])
            if not gradients:
                yield rows, log_likelihoods, None
                continue
            minus_one = logits.new_full((len(rows), 1), -1)
            grad_logits = logits.exp_().scatter_add_(1, wanted[:, None], minus_one)
            if capped is not None:
                grad_logits *= capped.square_().neg_().add_(1)
            yield rows, log_likelihoods, grad_logits.to(self.dtype)

    def add_weight_gradient(
        self, total: Tensor | None, grad_logits: Tensor, rows: Tensor, dtype: torch.dtype
    ) -> Tensor:
        if self.tokens is not None:
            grad_logits = grad_logits.index_select(1, self.tokens)
        if total is None:
            return (grad_logits.T @ rows).to(dtype)
        if self.dtype == dtype:
            return total.addmm_(grad_logits.T, rows)
        return total.add_(grad_logits.T @ rows)


class _SummedLoss(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass. The backward pass only scales them.

    `trained` gets the gradient of `weight`, or of only its rows for the job's tokens.
    """

    @staticmethod
    def forward(
        context: Any, states: Tensor, trained: Tensor, weight: Tensor, job: _Job
    ) -> tuple[Tensor, Tensor]:
        for_states, for_weight = (job.training and each for each in context.needs_input_grad[:2])
        matrix, loss = weight.to(job.dtype), states.new_zeros((), dtype=torch.float32)
        log_likelihoods, state_gradients, weight_gradient = [], [], None
        for rows, own, grad in job.chunks(states, matrix, gradients=for_states or for_weight):
            log_likelihoods.append(own)
            loss -= own.sum()
            if for_states and grad is not None:
                state_gradients.append(product(grad, matrix.T))
            if for_weight and grad is not None:
                weight_gradient = job.add_weight_gradient(
                    weight_gradient, grad, rows, trained.dtype
                )
        state_gradient = torch.cat(state_gradients).to(states.dtype) if for_states else None
        context.gradients = state_gradient, weight_gradient
        parts = -torch.cat(log_likelihoods).flatten()
        context.mark_non_differentiable(parts)
        return loss, parts

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor, _parts: Tensor) -> tuple[Tensor | None, ...]:
        # Drop the context's reference, or autograd would copy the gradients before accumulating.
        gradients, context.gradients = context.gradients, None
        return *(None if g is None else g.mul_(scale) for g in gradients), None, None


class _TokenLosses(torch.autograd.Function):
    """Like `_SummedLoss`, but each token has its own scale, which only the backward pass knows.

    A state's gradient can wait for that scale. The weight's gradient is a sum over the tokens, so
    for a weight that is trained, the backward pass computes the logits again.
    """

    @staticmethod
    def forward(context: Any, states: Tensor, trained: Tensor, weight: Tensor, job: _Job) -> Tensor:
        for_states, for_weight = (job.training and each for each in context.needs_input_grad[:2])
        matrix, log_likelihoods, state_gradients = weight.to(job.dtype), [], []
        for _, own, grad in job.chunks(states, matrix, gradients=for_states and not for_weight):
            log_likelihoods.append(own)
            if grad is not None:
                state_gradients.append(product(grad, matrix.T))
        context.job, context.dtypes = job, (states.dtype, trained.dtype)
        # Save the weight, not a view of it: ZeRO-3 swaps its data between forward and backward.
        context.save_for_backward(*((states, weight) if for_weight else state_gradients))
        return -torch.cat(log_likelihoods).flatten()

    @staticmethod
    @once_differentiable
    def backward(context: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        job, (state_dtype, weight_dtype) = context.job, context.dtypes
        for_states, for_weight = context.needs_input_grad[:2]
        state_gradients, weight_gradient = list(context.saved_tensors), None
        if for_weight:
            (states, weight), state_gradients, done = state_gradients, [], 0
            matrix = weight.to(job.dtype)
            for rows, _, grad in job.chunks(states, matrix, gradients=True):
                if for_states:
                    state_gradients.append(product(grad, matrix.T))
                scaled = (rows * scales[done : done + len(rows), None]).to(job.dtype)
                done += len(rows)
                weight_gradient = job.add_weight_gradient(
                    weight_gradient, grad, scaled, weight_dtype
                )
        if not for_states:
            return None, weight_gradient, None, None
        state_gradient = torch.cat(state_gradients) * scales[:, None]
        return state_gradient.to(state_dtype), weight_gradient, None, None
