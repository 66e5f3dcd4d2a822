"""Lightning's DDP, FSDP2 and DeepSpeed strategies, adapted to running CPU or CUDA workers."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, cast

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from isotrain.errors import InputError, RunError
from isotrain.integrations.lightning.cluster import RunningWorkers
from isotrain.integrations.lightning.stepping import StepOptions, Stepping
from isotrain.integrations.optimizers import starting_settings
from isotrain.strategies import deepspeed_adapter
from isotrain.strategies.blocks import find_blocks
from isotrain.strategies.fsdp import shard_unit
from isotrain.strategies.lockstep import ModuleOrder
from isotrain.system.overrides import replaced

# ZeRO updates flat slices that span parameters, so the optimiser must treat elements independently.
_ELEMENTWISE = {"SGD", "Adam", "AdamW", "FusedAdam", "Adamax", "NAdam", "RAdam", "RMSprop"}
_ELEMENTWISE |= {"Adagrad", "Adadelta"}


class Replicated(Stepping, DDPStrategy):
    def __init__(self, options: StepOptions) -> None:
        # One process allows unused parameters, so several must too.
        super().__init__(options, RunningWorkers(), find_unused_parameters=True)


class _Sharded(Stepping):
    """Raises an error if workers run different modules, which would hang a sharded model."""

    gathers_weights = True
    _order: ModuleOrder | None = None

    def watch_paths(self) -> None:
        if "gloo" in dist.get_backend():  # The check exchanges CPU tensors.
            modules = self.module.named_modules()
            self._order = ModuleOrder({name or "the module": module for name, module in modules})
            for hook in self._order.hooks:
                self._until_teardown.callback(hook.remove)

    def run_module(self, call: Callable[[], Any]) -> Any:
        training = self.module.trainer.training
        if self._order is None or not (training or self.gathers_weights):
            return call()
        try:
            with self._order.checking(training=training):
                return call()
        except RunError as error:
            cause = str(error).partition(" Use --strategy")[0]
            raise RunError(f'{cause} Use strategy("ddp"), which allows any path.') from None


class Fsdp(_Sharded, ModelParallelStrategy):
    """Built on ModelParallelStrategy, as FSDPStrategy refuses a CPU. `_shard` does the sharding."""

    averages_gradients = False

    def __init__(self, options: StepOptions) -> None:
        workers = RunningWorkers()
        super().__init__(
            options, workers, data_parallel_size=workers.world_size(), tensor_parallel_size=1
        )
        self._root: _Root | None = None

    def setup(self, trainer: L.Trainer) -> None:
        if self._root is None or self._root.module is not self.module:
            self._root = self._shard()
        self.watch_paths()
        with replaced(self.module, "configure_model", lambda: None):  # Lightning requires it.
            super().setup(trainer)

    def run_module(self, call: Callable[[], Any]) -> Any:
        assert self._root is not None
        root = self._root
        output = super().run_module(lambda: root(call))
        if not self.module.trainer.training:
            cast(FSDPModule, root).reshard()  # Only a backward pass would do it otherwise.
        return output

    def _shard(self) -> "_Root":
        if any(isinstance(p, DTensor) or p.is_meta for p in self.module.parameters()):
            raise InputError(
                "The module is sharded already, or has weights on the meta device, whose values "
                "would depend on the number of workers. Give a plain module: isotrain shards it."
            )
        self.precision_plugin.convert_module(self.module)
        for tensor in chain(self.module.parameters(), self.module.buffers()):
            # Start from rank 0's weights, as DDP does, or shards would mix initialisations.
            first = tensor.detach().to(self.root_device).contiguous()
            dist.broadcast(first, src=0)
            tensor.detach().copy_(first)
        root = _Root(self.module)
        for unit in [*find_blocks(self.module).values(), root]:
            shard_unit(unit, self.device_mesh["data_parallel"])
        return root


class _Root(nn.Module):
    """Gathers the weights outside the blocks for any step method, not only for `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class _DeepSpeedAnywhere(DeepSpeedStrategy):
    """DeepSpeedStrategy without its checks for CUDA, using the existing process group."""

    setup_distributed = DDPStrategy.setup_distributed

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)


class Zero(_Sharded, _DeepSpeedAnywhere):
    def __init__(self, options: StepOptions, stage: int) -> None:
        workers = RunningWorkers()
        # DeepSpeed is given the device's index, and can't take None.
        workers.device = torch.device(workers.device.type, workers.device.index or 0)
        config = deepspeed_adapter.base_config(stage, workers.device)
        with deepspeed_adapter.session(workers.device):
            super().__init__(options, workers, config=config, logging_level="ERROR")
        self.gathers_weights = stage == 3
        self._autocasts = False

    def block_backward_sync(self) -> Any:
        """Do nothing: stage 1 already reduces once a step, and stages 2 and 3 can't defer it."""
        return nullcontext()

    def run_module(self, call: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            if self._autocasts:
                # Wrap the step methods, since DeepSpeed's engine disables an outer autocast.
                bf16 = torch.autocast(self.root_device.type, torch.bfloat16, cache_enabled=False)
                for name in ("training_step", "validation_step", "test_step", "predict_step"):
                    method = bf16(getattr(self.module, name))
                    stack.enter_context(replaced(self.module, name, method))
            return super().run_module(call)

    def setup_environment(self) -> None:
        precision = self.precision_plugin.precision
        if precision == "bf16-mixed":  # DeepSpeed would use bf16 weights instead of autocast.
            self.precision_plugin, self._autocasts = DeepSpeedPrecision("32-true"), True
        elif precision != "32-true":
            raise InputError(
                f"DeepSpeed gives precision={precision!r} another meaning than the other "
                'strategies do, and would train another model. Use "bf16-mixed" or "32-true".'
            )
        for hook in ("backward", "configure_gradient_clipping"):
            if is_overridden(hook, self.module):
                raise InputError(
                    f"Under DeepSpeed, the module's own {hook} would have no effect. Remove it, "
                    'or use strategy("ddp") or strategy("fsdp").'
                )
        self._until_teardown.enter_context(deepspeed_adapter.session(self.root_device))
        super().setup_environment()

    def setup(self, trainer: L.Trainer) -> None:
        super().setup(trainer)
        self.watch_paths()

    def _init_optimizers(self) -> Any:
        optimizer, schedule = super()._init_optimizers()
        if (name := type(optimizer).__name__) not in _ELEMENTWISE:
            raise InputError(
                f"ZeRO cuts parameters into flat pieces, so {name} might step differently on each "
                'number of workers. Use strategy("ddp"), or one of '
                f"{', '.join(sorted(_ELEMENTWISE))}."
            )
        self._optimizer_settings = starting_settings([optimizer])
        return optimizer, schedule

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """DeepSpeed saves the optimiser state itself, and Lightning would discard this copy."""
        return {}

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with deepspeed_adapter.session(self.root_device):  # Users also save after `fit`.
            super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        shards = len(list(Path(checkpoint_path).glob("*/*_optim_states.pt")))
        needs_shards = self.zero_stage_3 or self.module.trainer.training
        if needs_shards and shards not in (0, self.world_size):
            raise InputError(
                f"{checkpoint_path} is in DeepSpeed's format and was saved by {shards} workers, "
                f"so {self.world_size} can't load it. Use {shards} workers. Checkpoints of ddp, "
                "fsdp and isotrain.train resume on any number."
            )
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)
