"""Stops a model whose path depends on its data, before the workers' collectives can mismatch.

Collectives are paired by their order alone. Workers on different paths through a sharded model
would hang, or add one parameter's gradient to another's.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.errors import RunError
from isotrain.system.overrides import replaced
from isotrain.workers import group

_END = "the end of the model"
_checked: ContextVar["ModuleOrder | None"] = ContextVar("module_order", default=None)


class ModuleOrder:
    """Checks that every forward pass runs the modules that gather weights in one order.

    In the first pass of training, and of evaluation, workers compare each module before they run
    it. Later passes are compared with that one, which needs no communication.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        """Call this after FSDP or DeepSpeed has set its hooks, so that the check runs first."""
        self._agreed: dict[bool, list[str]] = {}
        self._expected: list[str] | None = None
        self._so_far: list[str] | None = None
        self.hooks = [
            module.register_forward_pre_hook(partial(self._before, name), prepend=True)
            for name, module in (modules.items() if group.world_size() > 1 else ())
        ]

    @contextmanager
    def checking(self, *, training: bool) -> Iterator[None]:
        self._expected = self._agreed.get(training)
        self._so_far, token = [], _checked.set(self)
        try:
            yield
            self._before(_END)
            # The trials before step 1 have no gradients, and run the model in several ways.
            if torch.is_grad_enabled() or not training:
                self._agreed[training] = self._so_far
        finally:
            self._so_far = None
            _checked.reset(token)

    def unchecked(self) -> AbstractContextManager[None]:
        return replaced(self, "_so_far", None)

    def _before(self, name: str, *_hook_arguments: object) -> None:
        if self._so_far is None:
            return  # Gradient checkpointing is running the module again.
        if self._expected is None:
            _require_agreement([name], "workers reached {} and {} at the same point")
        elif name != (expected := self._expected[len(self._so_far)]):
            raise _branch_error(f"one micro-batch reached {name} where another reached {expected}")
        self._so_far.append(name)


@contextmanager
def repeating_forward() -> Iterator[bool]:
    """For generation. Yields whether all workers must run the model the same number of times."""
    order = _checked.get()
    with order.unchecked() if order else nullcontext():
        yield order is not None and group.world_size() > 1


def require_same_gradients(loss: Tensor, names: Mapping[Tensor, str]) -> None:
    """Check that all workers' backward passes will reach the same parameters in the same order."""
    if group.world_size() > 1:
        used = [names[leaf] for leaf in leaves_by_first_use(loss) if leaf in names]
        _require_agreement(used, "one worker's loss used {} where another's used {}")


def leaves_by_first_use(loss: Tensor) -> list[Tensor]:
    """The graph's leaves in order of first use. Backward finishes their gradients in reverse."""
    first_use: dict[Tensor, tuple[int, int]] = {}
    pending = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        for position, (source, _) in enumerate(node.next_functions):
            if (leaf := getattr(source, "variable", None)) is not None:
                # Only this private counter tells the order in which operations ran.
                use = (node._sequence_nr(), position)
                first_use[leaf] = min(use, first_use.get(leaf, use))
            elif source is not None and source not in seen:
                seen.add(source)
                pending.append(source)
    return sorted(first_use, key=first_use.__getitem__)


def _require_agreement(names: list[str], complaint: str) -> None:
    """Raise on every worker unless all of them give the same `names`."""
    if group.world_size() == 1:
        return
    digest = int.from_bytes(hashlib.blake2b("\n".join(names).encode(), digest_size=7).digest())
    # Reduce on the CPU, to avoid waiting for the GPU's queued work.
    extremes = torch.tensor([digest, -digest], device="cpu")
    dist.all_reduce(extremes, op=dist.ReduceOp.MAX)
    if extremes.sum() == 0:
        return
    for at_one_point in zip_longest(*group.gather(names), fillvalue="nothing more"):
        if len(different := sorted(set(at_one_point))) > 1:
            raise _branch_error(complaint.format(*different))


def _branch_error(what_happened: str) -> RunError:
    return RunError(
        f"The model's path depends on its data or on chance: {what_happened}. This strategy needs "
        "every worker to use the same weights in the same order. Use --strategy ddp or zero1, "
        "which allow any path."
    )
