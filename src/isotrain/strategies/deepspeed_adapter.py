"""Everything that relies on DeepSpeed's settings and internals.

DeepSpeed picks its device as it is imported, so each function imports it, inside `session`.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.strategies.base import Setup
from isotrain.strategies.optimizer import full_shape
from isotrain.strategies.shards import Shard
from isotrain.system.overrides import environment, replaced
from isotrain.workers import group

Engine = Any
Layout = dict[Tensor, list[tuple[int, Shard]]]
"""For each of a worker's flat partitions, the shards in it and their offsets."""

# Elements reduced or gathered at once. DeepSpeed's defaults take 2 GB for a single buffer.
BUCKET_ELEMENTS = {"cpu": 2**22, "cuda": 2**25}


@contextmanager
def session(device: torch.device) -> Iterator[None]:
    """Point DeepSpeed at `device` and torch's default group, and restore its globals afterwards."""
    local_rank = torch.cuda.current_device() if device.type == "cuda" else 0
    variables = {
        "DS_ACCELERATOR": device.type,
        "LOCAL_RANK": str(local_rank if device.index is None else device.index),
        "OMPI_COMM_WORLD_LOCAL_RANK": None,  # DeepSpeed insists that it equals LOCAL_RANK.
        "LOCAL_SIZE": "1",  # Otherwise each reduction on a CPU runs numactl.
        # Importing DeepSpeed sets this variable. Listing it here restores it afterwards.
        "PYTORCH_NVML_BASED_CUDA_CHECK": os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK"),
    }
    with ExitStack() as undo:
        undo.enter_context(environment(variables))

        def replace(module: str, name: str, value: object) -> None:
            undo.enter_context(replaced(import_module(f"deepspeed.{module}"), name, value))

        logger = import_module("deepspeed.utils").logger
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)

        # DS_ACCELERATOR has no effect if this process has already imported DeepSpeed.
        accelerators = import_module(f"deepspeed.accelerator.{device.type}_accelerator")
        accelerator = getattr(accelerators, f"{device.type.upper()}_Accelerator")()
        replace("accelerator.real_accelerator", "ds_accelerator", accelerator)
        # This would compile a shared-memory all-reduce under the user's home folder.
        replace("comm.torch", "build_shm_op", lambda: None)
        # In a gloo group, DeepSpeed would reduce CPU copies of CUDA tensors and copy the input back
        # over ZeRO-3's result, which is a part of that input. gloo takes the tensors as they are.
        replace("comm.torch", "_needs_cpu_staging", lambda *_: False)
        # With a backend in place, DeepSpeed neither looks for MPI nor starts a group.
        backend = import_module("deepspeed.comm.torch").TorchBackend(None, None, None)
        if hasattr(dist, "all_gather_single"):  # The older functions that it calls then warn.
            backend.all_gather_function = dist.all_gather_single
            backend.reduce_scatter_function = dist.reduce_scatter_single
        replace("comm.comm", "cdb", backend)
        # DeepSpeed's copy of the group would have a different timeout, and outlive the original.
        replace("utils.groups", "_WORLD_GROUP", dist.group.WORLD)
        # ZeRO-3 leaves modules on this stack under gradient checkpointing, and swaps `linear`.
        replace("runtime.zero.parameter_offload", "FWD_MODULE_STACK", [])
        undo.enter_context(replaced(nn.functional, "linear", nn.functional.linear))
        yield


def partition(parameter: nn.Parameter) -> None:
    """Keep only this worker's part of `parameter`, for ZeRO-3. Its dtype doesn't change."""
    import deepspeed

    holder = nn.ParameterList([parameter])
    deepspeed.zero.Init(holder, data_parallel_group=dist.group.WORLD, dtype=torch.float32)


def base_config(stage: int, device: torch.device) -> dict[str, Any]:
    """The settings that isotrain's own ZeRO strategy shares with its Lightning one."""
    bucket = BUCKET_ELEMENTS[device.type]
    return {
        # Required, but unused: a step ends when `step` is called, and the loss is not divided.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
        },
    }


def start_engine(
    objective: nn.Module, optimizer: torch.optim.Optimizer, stage: int, setup: Setup
) -> Engine:
    import deepspeed

    for module in objective.modules() if stage == 3 else ():
        # ZeRO-3 gathers only a module's own weights, but these peft layers read their children's.
        if type(module).__name__ in ("TrainableTokensLayer", "ParamWrapper"):
            for parameter in module.parameters():
                deepspeed.zero.register_external_parameter(module, parameter)
    bucket, config = BUCKET_ELEMENTS[setup.device.type], base_config(stage, setup.device)
    config["gradient_allreduce_op"] = "mean" if stage == 3 else "sum"
    config["gradient_clipping"] = setup.rule.recipe.max_grad_norm
    config["zero_optimization"] |= {
        "sub_group_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        # By default, small parameters and up to a billion other elements stay gathered.
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": 3 * bucket,
        # A "leaf" module's gradients would bypass the parameters' own hooks.
        "leaf_module": {"classes": []},
    }
    return deepspeed.initialize(model=objective, optimizer=optimizer, config=config)[0]


def layout(engine: Engine, names: Mapping[Tensor, str]) -> Layout:
    """Find this worker's shard of each trainable parameter in DeepSpeed's flat partitions."""

    def place(flat: Tensor, offset: int, parameter: Tensor, start: int, stop: int) -> None:
        if start < stop:
            weights = flat.detach()[offset : offset + stop - start]
            shard = Shard(names[parameter], full_shape(parameter), start, weights)
            placed[flat].append((offset, shard))

    placed: Layout = {}
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        # Each parameter is padded and cut evenly. A worker's parts are then laid end to end.
        for flat, members in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            placed[flat], offset = [], 0
            for member in members:
                size = member.partition_numel()
                start = group.rank() * size
                place(flat, offset, member, start, min(start + size, member.ds_numel))
                offset += size
    else:
        # Whole parameters are laid end to end, and the result is cut evenly between workers.
        (flat,) = zero.single_partition_of_fp32_groups
        placed[flat] = []
        members, positions = zero.round_robin_bit16_groups[0], zero.round_robin_bit16_offsets[0]
        for member, position in zip(members, positions, strict=True):
            offset = position - group.rank() * len(flat)
            start, stop = max(-offset, 0), min(len(flat) - offset, member.numel())
            place(flat, offset + start, member, start, stop)
    return placed


def publish_weights(engine: Engine) -> None:
    """Make the model use weights that were written to the flat partitions."""
    if engine.zero_optimization_stage() == 3:
        # In fp32 the model shares the partitions' memory, so only gathered copies can be stale.
        engine.empty_partition_cache()
    else:
        engine.optimizer.update_lp_params()


def prepare_to_reduce(engine: Engine) -> None:
    """Allocate ZeRO-1's buffers, which a worker that ran no backward pass lacks."""
    engine.optimizer.setup_buckets()


def abandon_backward(engine: Engine) -> None:
    """After a backward pass that raised, DeepSpeed would take every later one as nested in it."""
    engine.optimizer.exit_backward()
