"""Call a user's loss function, check what it returns, and convert that to a `LossOutput`."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isotrain.engine.saving import persistent_buffers
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.workloads.custom.coupled import only_coupled, row_tensors

_RESERVED = ["step", "epoch", "loss", "grad_norm", "learning_rate", "tokens", "seconds"]
_RESERVED += ["state_hash", "tokens_seen", "tokens_by_source", "mfu"]
_CONTRACT = (
    "loss(model, batch) must return (sum, count) or (sum, count, terms), such as "
    '(F.cross_entropy(logits, labels, reduction="sum"), len(labels))'
)


class CheckedLoss:
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        keeps_outputs: bool,
        coupled: bool,
        sharded: bool,
        emit: Listener,
    ) -> None:
        self._function, self._keeps_outputs, self._emit = function, keeps_outputs, emit
        self._sharded, self._coupled = sharded, coupled
        self._has_trained = False

    def __call__(self, model: nn.Module, batch: Any, info: PassInfo) -> LossOutput:
        training = torch.is_grad_enabled()
        first = training and not self._has_trained
        self._has_trained |= training
        buffers = _copy_buffers(model) if first else {}
        try:
            with _ShardedWeightGuard(model) if first and self._sharded else nullcontext():
                returned = self._function(model, batch)
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                f"A micro-batch has a single row, which BatchNorm can't train on ({error}). "
                "Lower min_micro_batches, or choose a global_batch_size that leaves more rows "
                "for an epoch's last step."
            ) from error
        if buffers:
            self._warn_of_changed_buffer(buffers, _copy_buffers(model))
        output = self._checked(returned, training)
        # Skip sharded models: FSDP's graph holds gathered copies instead of the parameters.
        checkable = first and output.target_count and not self._sharded
        if checkable and not _depends_on([output.loss_sum, *output.summaries.values()], model):
            raise InputError(
                "The sum that loss returned doesn't depend on the model that it was given, so "
                "nothing would be trained. Use loss's first argument, not a model from outside."
            )
        return output

    def _checked(self, returned: Any, training: bool) -> LossOutput:
        if self._coupled and isinstance(returned, Mapping):
            returned = only_coupled(returned)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise InputError(f"{_CONTRACT}, but it returned {_describe(returned)}.")
        total, count = returned[:2]
        terms = returned[2] if len(returned) == 3 else {}
        if not isinstance(total, Tensor) or total.numel() != 1:
            raise InputError(f"{_CONTRACT}, but its sum is {_describe(total)}.")
        if not _is_number(count) or not 0 <= (count := _number(count)) < math.inf:
            raise InputError(f"{_CONTRACT}, but its count is {_describe(count)}.")
        if not isinstance(terms, Mapping):
            raise InputError(f"{_CONTRACT}, but its terms are {_describe(terms)}, not a dict.")
        total = total.float().reshape(())
        summaries = row_tensors(terms) if self._coupled else {}
        if training and not any(each.requires_grad for each in (total, *summaries.values())):
            if count:
                raise InputError(
                    "The sum that loss returned has no gradient. Compute it from the model's "
                    "trainable weights, without detach(), item() or no_grad()."
                )
            total = total.clone().requires_grad_()

        sums, outputs = {}, {}
        for name, value in terms.items():
            if not isinstance(name, str) or name in _RESERVED or name.startswith("eval_"):
                raise InputError(f"loss can't log a term called {name!r}. Give it another name.")
            if _is_number(value):
                sums[name] = _number(value)
            elif not isinstance(value, Tensor) or not (self._keeps_outputs or self._coupled):
                raise InputError(
                    f"The term {name!r} is {_describe(value)}. Return its sum to have its mean "
                    "logged, or return a tensor and give metrics= a function that uses it."
                )
            elif self._keeps_outputs and not training:
                outputs[name] = value.detach().to("cpu", copy=True)
        return LossOutput(total, count, sums, outputs, summaries=summaries)

    def _warn_of_changed_buffer(self, before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
        for name, value in before.items():
            if name in after and not torch.equal(value.nan_to_num(), after[name].nan_to_num()):
                self._emit(
                    Notice(
                        f"The buffer {name} changes in the forward pass. Each worker changes its "
                        "own copy, and only the first worker's is saved, so anything that uses the "
                        "buffer depends on the worker count."
                    )
                )
                return


class _ShardedWeightGuard(TorchFunctionMode):
    """Raises if the loss uses a weight while it is sharded. Under ZeRO-3 it would be empty."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        shards = [
            self._names[id(value)]
            for argument in (*args, *(kwargs or {}).values())
            for value in (argument if isinstance(argument, list | tuple) else [argument])
            if id(value) in self._names and _is_shard(value)
        ]
        try:
            result = func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError) as error:
            if not shards:
                raise
            raise _not_gathered(shards[0]) from error
        # FSDP's and DeepSpeed's own hooks use shards too, but their results have no gradient.
        if shards and isinstance(result, Tensor) and result.grad_fn is not None:
            raise _not_gathered(shards[0])
        return result


def _depends_on(results: list[Tensor], model: nn.Module) -> bool:
    own = set(map(id, model.parameters()))
    pending, seen = [result.grad_fn for result in results], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            # Reentrant checkpointing hides the weights that it uses.
            if id(getattr(node, "variable", None)) in own or "Checkpoint" in node.name():
                return True
            pending += [source for source, _ in node.next_functions]
    return False


def _not_gathered(name: str) -> InputError:
    return InputError(
        f"{name} is used outside its own module's forward pass, where this strategy holds only a "
        'part of it. Use strategy="ddp", "zero1" or "zero2". For a penalty on the weights, '
        "weight_decay works under every strategy."
    )


def _is_shard(parameter: Tensor) -> bool:
    emptied = parameter.numel() != getattr(parameter, "ds_numel", parameter.numel())
    return emptied or hasattr(parameter, "placements")


def _copy_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Copy the buffers, except running statistics, which the engine keeps alike on all workers."""
    return {
        name: buffer.detach().clone()
        for name, buffer in persistent_buffers(model).items()
        if not hasattr(model.get_submodule(name.rpartition(".")[0]), "track_running_stats")
    }


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 0
    return isinstance(value, int | float | np.number)


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"{len(value)} values"
    return repr(value) if _is_number(value) or value is None else f"a {type(value).__name__}"
