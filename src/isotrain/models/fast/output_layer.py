"""Compute a language model's logits and cross-entropy in chunks, so the full logits never exist."""

from contextlib import ExitStack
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
        undo.enter_context(replaced(self._head, "forward", partial(_summed_loss, self._head, cap)))

    def __call__(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss. `states[i]` is the hidden state that predicts `targets[i]`."""
        return self.with_parts(states, targets)[0]

    def with_parts(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and each target's loss, which has no gradient."""
        loss, parts = self._head(states, targets)
        return loss, parts


def _output_layer(model: Any) -> Any:
    """The linear layer or, if some tokens' rows are trained, peft's layer that holds them."""
    return getattr(model.lm_head, "token_adapter", model.lm_head)


def _plain_layer(layer: Any) -> Any:
    return layer.base_layer if hasattr(layer, "trainable_tokens_delta") else layer


def _summed_loss(layer: Any, cap: float | None, states: Tensor, targets: Tensor) -> Any:
    weight = trained = _plain_layer(layer).weight
    tokens = None
    if layer is not _plain_layer(layer):
        trained = layer.trainable_tokens_delta["default"]
        tokens = to_device(torch.tensor(layer.token_indices["default"]), weight.device)
        weight = weight.index_copy(0, tokens, trained.detach().to(weight.dtype))
    device_type, dtype = "cpu" if states.is_cpu else "cuda", weight.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    training = torch.is_grad_enabled()
    apply: Any = _ChunkedLoss.apply
    with torch.autocast(device_type, enabled=False):
        return apply(states, trained, weight.detach(), tokens, targets, cap, dtype, training)


class _ChunkedLoss(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass. The backward pass only scales them.

    `trained` gets the gradient of `weight`, or of only its rows for `tokens` if those are given.
    """

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        trained: Tensor,
        weight: Tensor,
        tokens: Tensor | None,
        targets: Tensor,
        cap: float | None,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        for_states, for_weight = (training and needed for needed in context.needs_input_grad[:2])
        kind = "cpu" if states.is_cpu else "cuda"
        chunks = max(1, -(-len(targets) * len(weight) // CHUNK_LOGITS[kind]))
        matrix, loss = weight.to(dtype), states.new_zeros((), dtype=torch.float32)
        log_likelihoods, state_gradients, weight_gradient = [], [], None
        buffer = loss.new_empty(-(-len(targets) // chunks), len(weight))
        for rows, wanted in zip(states.to(dtype).chunk(chunks), targets.chunk(chunks), strict=True):
            logits, width = buffer[: len(rows)], _COLUMNS[kind]
            for columns, part in zip(logits.split(width, 1), matrix.split(width), strict=True):
                columns.copy_(product(rows, part))
            capped = None if cap is None else logits.div_(cap).tanh_()
            logits = logits if capped is None or cap is None else capped * cap
            torch.log_softmax(logits, -1, out=logits)
            log_likelihoods.append(logits.gather(1, wanted[:, None]))
            loss -= log_likelihoods[-1].sum()
            if not (for_states or for_weight):
                continue
            minus_one = logits.new_full((len(rows), 1), -1)
            grad_logits = logits.exp_().scatter_add_(1, wanted[:, None], minus_one)
            if capped is not None:
                grad_logits *= capped.square_().neg_().add_(1)
            grad_logits = grad_logits.to(dtype)
            if for_states:
                state_gradients.append(product(grad_logits, matrix.T))
            if tokens is not None:
                grad_logits = grad_logits.index_select(1, tokens)
            if for_weight and weight_gradient is None:
                weight_gradient = (grad_logits.T @ rows).to(trained.dtype)
            elif for_weight and weight_gradient is not None and dtype == trained.dtype:
                weight_gradient.addmm_(grad_logits.T, rows)
            elif for_weight and weight_gradient is not None:
                weight_gradient += grad_logits.T @ rows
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
        return *(None if g is None else g.mul_(scale) for g in gradients), *[None] * 6
