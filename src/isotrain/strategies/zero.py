"""DeepSpeed's ZeRO. Stage 1 shards optimiser state, 2 adds gradients, and 3 adds weights."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from isotrain.errors import InputError
from isotrain.runs.state import SavedState, StateShare
from isotrain.strategies import deepspeed_adapter
from isotrain.strategies.base import Setup, Strategy, uncached_casts
from isotrain.strategies.lockstep import ModuleOrder, require_same_gradients
from isotrain.strategies.objective import LossOutput, PassInfo
from isotrain.strategies.optimizer import trainable_parameters
from isotrain.strategies.shards import ShardOptimizer
from isotrain.system.overrides import replaced
from isotrain.workers import group, process


class _Zero(Strategy):
    """DeepSpeed partitions, reduces, clips and gathers. The step itself is `ShardOptimizer`'s.

    DeepSpeed would step many parameters as one flat tensor, with one step count, and would treat
    a missing gradient as zero.
    """

    stage: ClassVar[int]

    @classmethod
    def check_installed(cls) -> None:
        if find_spec("deepspeed") is None:
            raise InputError(
                f"--strategy zero{cls.stage} needs DeepSpeed, which is not installed. Run "
                '`pip install ".[deepspeed]"` in isotrain\'s folder, or use --strategy fsdp.'
            )

    def __init__(self, setup: Setup) -> None:
        self._device = setup.device
        with ExitStack() as undo:
            undo.enter_context(process.process_group(setup.device))
            undo.enter_context(process.prompt_release(setup.device))
            undo.enter_context(deepspeed_adapter.session(setup.device))
            self.objective = setup.build()
            setup.materialize_buffers(self.objective)
            for parameter in self.objective.parameters():
                setup.materialize(parameter)
                if self.stage == 3:
                    deepspeed_adapter.partition(parameter)

            self._names: dict[Tensor, str] = {
                p: name for name, p in trainable_parameters(self.objective.model).items()
            }
            self._used: set[str] = set()
            for trainable, name in self._names.items():
                # Set before DeepSpeed's own hooks, which take the gradient away.
                hook = trainable.register_post_accumulate_grad_hook(
                    partial(self._on_gradient, name)
                )
                undo.callback(hook.remove)

            self._flat_optimizer = _Delegate(list(self._names))
            self._engine = deepspeed_adapter.start_engine(
                self.objective, self._flat_optimizer, self.stage, setup
            )
            self._layout = deepspeed_adapter.layout(self._engine, self._names)
            self._optimizer = ShardOptimizer(
                setup.rule, [shard for placed in self._layout.values() for _, shard in placed]
            )
            self._undo = undo.pop_all()

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        output: LossOutput = self._engine(batch, info)
        return output

    def backward(self, loss: Tensor, *, last: bool) -> None:
        if self.lockstep and not self.objective.packed:  # A known family takes one path.
            require_same_gradients(loss, self._names)
        self._engine.backward(loss)

    def update(
        self, learning_rate: float, totals: Tensor, divisor: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        totals = self._share_totals(totals.to(self._device))
        if not self._used:
            return torch.zeros((), device=self._device), totals
        self._flat_optimizer.on_step = partial(self._step, learning_rate)
        # DeepSpeed divides by its loss scale before it measures and clips.
        with replaced(self._engine.optimizer, "loss_scale", divisor):
            self._engine.step()
        self._used.clear()
        # DeepSpeed skips the update when the norm is not finite, and reports it as infinite.
        norm = self._engine.get_global_grad_norm()
        return torch.as_tensor(norm, dtype=torch.float32, device=self._device), totals

    def state(self) -> StateShare:
        return self._optimizer.state()

    def restore(self, saved: SavedState) -> None:
        self._optimizer.restore(saved)
        deepspeed_adapter.publish_weights(self._engine)

    def close(self) -> None:
        with self._undo:
            self._engine.destroy()
        del self.objective, self._names, self._flat_optimizer
        del self._engine, self._layout, self._optimizer
        process.free_memory(self._device)

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        self._used.add(name)

    def _share_totals(self, totals: Tensor) -> Tensor:
        return group.sum_in_place(totals.clone())

    def _step(self, learning_rate: float, flat: Tensor) -> None:
        assert flat.grad is not None
        gradients = {
            shard.name: flat.grad[offset : offset + shard.weights.numel()]
            for offset, shard in self._layout[flat]
            if shard.name in self._used
        }
        self._optimizer.step(learning_rate, gradients)


class Zero1(_Zero):
    """Gradients are reduced once a step, so workers may run different passes and code paths."""

    stage = 1
    lockstep = False

    def discard_gradients(self) -> bool:
        for parameter in self._names:
            parameter.grad = None
        self._used.clear()
        deepspeed_adapter.abandon_backward(self._engine)
        return True

    def _share_totals(self, totals: Tensor) -> Tensor:
        """Also agree on which parameters have a gradient, since all must reduce the same ones."""
        used_here = totals.new_tensor([name in self._used for name in self._names.values()])
        sums = group.sum_in_place(torch.cat([totals, used_here]))
        users = sums[len(totals) :].tolist()
        for (parameter, name), count in zip(self._names.items(), users, strict=True):
            if count and name not in self._used:
                self._used.add(name)
                parameter.grad = torch.zeros_like(parameter)
        deepspeed_adapter.prepare_to_reduce(self._engine)
        return sums[: len(totals)]


class Zero2(_Zero):
    stage = 2
    lockstep = True


class Zero3(_Zero):
    stage = 3
    lockstep = shards_weights = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # DeepSpeed plans its gathers from the order of all modules, with or without weights.
        modules = self.objective.model.named_modules()
        self._order = ModuleOrder({name or "the model": module for name, module in modules})

    def forward(self, batch: Any, info: PassInfo) -> LossOutput:
        with self._order.checking(training=self.objective.training), uncached_casts(self._device):
            return super().forward(batch, info)

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        super()._on_gradient(name, parameter)
        # This stage can only average. Scaling the loss instead would change bf16's rounding.
        if parameter.grad is not None:
            parameter.grad.mul_(group.world_size())


class _Delegate(torch.optim.Optimizer):
    """The optimiser given to DeepSpeed, which replaces its parameters with flat partitions."""

    on_step: Callable[[Tensor], None]

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, defaults={"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        for parameter_group in self.param_groups:
            for flat in parameter_group["params"]:
                self.on_step(flat)
