"""RMS normalisation in few passes over memory. transformers spells it out in about twenty."""

from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from isotrain.system.overrides import replaced

PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


def fuse_norms(model: nn.Module, undo: ExitStack) -> None:
    for module in model.modules():
        if type(module).__name__ in PLAIN_NORMS:
            # With a partial and not a method, torch.compile would compile every layer anew.
            undo.enter_context(replaced(module, "forward", MethodType(_forward, module)))


def _forward(norm: Any, values: Tensor) -> Tensor:
    in_fp32 = values.dtype == norm.weight.dtype == torch.float32
    apply: Any = _RMSNorm.apply
    result: Tensor = (
        apply(values, norm.weight, norm.variance_epsilon)
        if in_fp32 and not torch.compiler.is_compiling()
        else type(norm).forward(norm, values)
    )
    return result


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square_()
        scale: Tensor = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(values, weight, scale)
        return (values * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        values, weight, scale = context.saved_tensors
        means, wanted = torch.zeros_like(scale), [True, context.needs_input_grad[1], False]
        for_values, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, values, weight.shape, means, scale, weight, None, wanted
        )
        # Layer norm's kernel also takes out the gradient's mean, which RMS norm keeps.
        mean = (gradient @ weight).div_(len(weight))[..., None]
        return for_values.add_(mean * scale), for_weight, None
