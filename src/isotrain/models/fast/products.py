"""fp32 matrix products through oneDNN, on the processors where torch's default, MKL, is slow."""

import os
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from isotrain.system.overrides import replaced

_SMALLEST_MATRIX = 2**15
"""For a smaller weight matrix, preparing a kernel for each new shape costs more than it saves."""
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
"""Each keeps 1,024 kernels by default, and is sized at its first use. A packed pass rarely has an
earlier one's shapes, and old kernels pin the heap, so memory would grow with every pass."""


@cache
def prefers_onednn() -> bool:
    """True on AMD processors with AVX-512. MKL doesn't use it there, and runs at half speed."""
    with suppress(OSError):
        return (
            torch.backends.mkldnn.is_available()
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
            and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        )
    return False


def product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ matrix.T + bias`, with no gradient."""
    if not _suits(rows, matrix):
        return nn.functional.linear(rows, matrix, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")
    return result


def reroute_linear_layers(model: nn.Module, undo: ExitStack) -> None:
    from transformers.pytorch_utils import Conv1D

    if not prefers_onednn():
        return
    for name in _KERNEL_CACHES:
        os.environ.setdefault(name, "64")
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module):
            undo.enter_context(replaced(module, "forward", MethodType(_forward, module)))


def _suits(rows: Tensor, matrix: Tensor) -> bool:
    return (
        rows.is_cpu
        and rows.dtype == matrix.dtype == torch.float32
        and rows.numel() > 0
        and matrix.numel() >= _SMALLEST_MATRIX
        and not torch.is_autocast_enabled("cpu")
        and prefers_onednn()
    )


def _forward(layer: Any, values: Tensor) -> Tensor:
    forward: Any = _Linear.apply
    outputs: Tensor = (
        forward(values, layer.weight, layer.bias, not isinstance(layer, nn.Linear))
        if _suits(values, layer.weight)
        else type(layer).forward(layer, values)
    )
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, values: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
    ) -> Tensor:
        # Save the weight, not a view of it: ZeRO-3 swaps its data between forward and backward.
        context.save_for_backward(values if context.needs_input_grad[1] else None, weight)
        context.transposed = transposed
        return product(values, weight.T if transposed else weight, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = context.saved_tensors
        for_values, for_weight, for_bias, _ = context.needs_input_grad
        flat, weight_gradient = grad_output.reshape(-1, grad_output.shape[-1]), None
        if for_weight:
            pair = flat.T, values.reshape(len(flat), -1).contiguous().T
            weight_gradient = product(*(pair[::-1] if context.transposed else pair))
        return (
            product(grad_output, weight if context.transposed else weight.T)
            if for_values
            else None,
            weight_gradient,
            flat.sum(0) if for_bias else None,
            None,
        )
