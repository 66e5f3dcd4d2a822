"""`--compile`: fuse the small operations of a model's layers with torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from isotrain.errors import RunError
from isotrain.models.source import first_line
from isotrain.strategies.blocks import find_blocks
from isotrain.system.overrides import replaced


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """Compile block by block: like blocks share their code, and a strategy's hooks stay outside."""
    from torch._dynamo.exc import ShortenTraceback  # The private base of compilers' errors.
    from transformers.modeling_layers import GradientCheckpointingLayer

    with ExitStack() as undo:
        for block in find_blocks(model).values() or [model]:
            _keep_hooks_outside(block, undo)
            if isinstance(block, GradientCheckpointingLayer) and block.gradient_checkpointing:
                # torch compiles nothing of a checkpoint that holds a graph break, as dropout is.
                # So compile what the checkpoint runs. The name is private to transformers.
                name = "_gradient_checkpointing_func"
                inside = partial(getattr(block, name), _compile(_call))
                undo.enter_context(replaced(block, name, inside))
            else:
                undo.enter_context(replaced(block, "forward", _compile(block.forward)))
        try:
            yield
        except ShortenTraceback as error:
            raise RunError(
                f"torch could not compile the model: {first_line(error)}. It needs a C++ compiler, "
                "and Triton on a GPU. Install those, or run the same command without --compile."
            ) from error


def _keep_hooks_outside(block: nn.Module, undo: ExitStack) -> None:
    """zero3 hooks every module, and torch would compile each hook anew for each of them."""

    def restore(hooks: dict[int, Any], key: int, hook: Any) -> None:
        if key in hooks:  # A hook may have removed itself.
            hooks[key] = hook

    _, *inside = block.modules()
    for module in inside:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                hooks[key] = torch.compiler.disable(hook)
                undo.callback(restore, hooks, key, hook)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without `fallback_random`, compiled code would draw other numbers than eager code.
    return torch.compile(function, dynamic=True, options={"fallback_random": True})


def _call(function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    return function(*inputs, **named)
