"""Refuse a run that can't fit in memory, before the model's weights are downloaded."""

import os
from contextlib import suppress
from dataclasses import replace

import psutil

from isotrain.config.commands import TrainOptions
from isotrain.config.options import as_flags
from isotrain.errors import InputError, gibibytes
from isotrain.models.source import Source, load_config
from isotrain.system.memory import host_memory
from isotrain.workers.base import Launcher
from isotrain.workers.launchers import under_torchrun
from isotrain.workloads.text.activations import rough_weight_count
from isotrain.workloads.text.alternatives import find_alternatives
from isotrain.workloads.text.assuming import architecture_for, full_steps, possible_tasks
from isotrain.workloads.text.footprint import Count, Settings, state_bytes
from isotrain.workloads.text.forecast import Forecaster, Machine, settings_of


def refuse_if_too_large(options: TrainOptions, launcher: Launcher, model: Source) -> None:
    """Raise if the weights, gradients and optimiser state alone exceed a worker's memory."""
    if options.uses_ray:  # Its workers may be on any machine.
        return
    refusal = None
    with suppress(InputError):  # The run finds any other mistake itself, and explains it better.
        refusal = _refusal(options, launcher, model)
    if refusal:
        raise InputError(refusal)


def _refusal(options: TrainOptions, launcher: Launcher, model: Source) -> str | None:
    config, hardware = load_config(model), launcher.hardware()
    workers = workers_here = options.worker_range[0]
    if under_torchrun():
        workers = int(os.environ["WORLD_SIZE"])
        workers_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        options = options.model_copy(update={"workers": workers})
    machine = Machine(hardware.device_type, hardware.supports_bf16, hardware.memory_bytes, False)
    limit = hardware.memory_bytes
    if hardware.device_type == "cpu":
        total = host_memory().total
        limit = (total + psutil.swap_memory().total) // workers_here
        machine = replace(machine, memory_bytes=total * workers // workers_here, shared=True)
    settings = settings_of(options, machine)

    # Building a model takes a moment, even without weights, so most runs stop here.
    generous = 2 * rough_weight_count(config)
    if _floor(Count(frozen=generous) if options.lora_rank else Count(generous), settings) <= limit:
        return None

    # The task is not known yet, so count the smallest model that it could lead to.
    kinds = possible_tasks(options, config, model)
    forecasters = [
        Forecaster(
            architecture_for(kind, options, config),
            full_steps(kind, options, config, model),
            machine,
        )
        for kind in kinds
    ]
    floors = []
    for forecaster in dict(zip((k.auto_class for k in kinds), forecasters, strict=True)).values():
        floors.append(_floor(forecaster.outline(options).weights.whole, settings))
        if floors[-1] <= limit:
            return None

    lines = [
        f"{model.name} doesn't fit in memory. Its weights, gradients and optimiser state alone "
        f"take at least {gibibytes(min(floors))} on each worker, and a worker has "
        f"{gibibytes(limit)}."
    ]
    for alternative in find_alternatives(forecasters[0], options):
        effect = "changes" if alternative.changes_model else "keeps"
        lines.append(
            f"It should fit with {as_flags(alternative.options)}, which {effect} the model."
        )
    if len(lines) == 1:
        lines.append("Use a smaller model, or devices with more memory.")
    return "\n".join([*lines, "`isotrain plan` takes the same options, and shows the details."])


def _floor(count: Count, settings: Settings) -> int:
    # --exact keeps no second copy of a sparse table's gradient.
    return sum(state_bytes(count, replace(settings, exact=False)).values())
