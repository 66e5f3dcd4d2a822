"""What makes the exact forms of ddp and fsdp agree in every bit, apart from the ordered sum."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.strategies.base import Setup
from isotrain.strategies.blocks import find_blocks
from isotrain.strategies.ddp import make_embeddings_sparse
from isotrain.strategies.objective import Objective
from isotrain.strategies.optimizer import UpdateRule
from isotrain.system.overrides import environment, replaced
from isotrain.workers.machine import torch_threads

ALIGNMENT = 64
"""A multiple of the number of values that any kernel takes at once. Kernels round the values that
are left over at a tensor's ends differently, so those must be the same ones on every layout."""


def prepared(setup: Setup) -> Setup:
    """Has the model's embeddings made sparse, before FSDP2 changes its classes."""

    def build() -> Objective:
        objective = setup.build()
        make_embeddings_sparse(objective, setup.device)
        return objective

    return replace(setup, build=build)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with ExitStack() as undo:
        undo.enter_context(environment({"CUBLAS_WORKSPACE_CONFIG": workspace}))
        undo.enter_context(replaced(torch.backends.cudnn, "benchmark", False))
        # Filling new tensors takes time, and only exposes kernels that read uninitialised memory.
        undo.enter_context(replaced(torch.utils.deterministic, "fill_uninitialized_memory", False))
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        yield


def sparse_tables(model: nn.Module, device: torch.device) -> set[Tensor]:
    """The weights of a CPU's sparse embeddings, except those that are tied."""
    uses = Counter[Tensor](p for _, p in model.named_parameters(remove_duplicate=False))
    tables = [m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.sparse]
    return {table for table in tables if device.type == "cpu" and uses[table] == 1}


def group_gradients_by_block(model: nn.Module) -> None:
    """Have each block add up its own gradients for an input, before those from elsewhere join.

    FSDP2 does that by wrapping a block's inputs. It changes the rounding if an input has other
    uses too, as a skip connection has, or an encoder's output.
    """

    def aliased(value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad:
            return value.view_as(value)
        return tuple(map(aliased, value)) if type(value) is tuple else value

    def hook(_block: nn.Module, inputs: Any, named: dict[str, Any]) -> tuple[Any, Any]:
        return aliased(inputs), {name: aliased(value) for name, value in named.items()}

    for block in find_blocks(model).values():
        block.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def norm_of(gradient: Tensor, *, is_table: bool) -> Tensor:
    """The norm of one whole gradient. That of a table may lack any of its rows of zeros."""
    values = (gradient[gradient.any(1)] if is_table else gradient).flatten()
    if not values.is_cpu and values.storage_offset() % ALIGNMENT:
        values = values.clone()  # A GPU's sums group the values by their addresses.
    norm: Tensor = torch.linalg.vector_norm(values)
    return norm


def threads_for_update(rule: UpdateRule) -> AbstractContextManager[object]:
    """Only the fused optimisers split a tensor between threads at aligned places."""
    return nullcontext() if type(rule) is UpdateRule else torch_threads(1)
