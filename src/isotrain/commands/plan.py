"""`isotrain plan`: say whether a run fits in memory, and under which options it would."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from heapq import nlargest

import numpy as np
import psutil

from isotrain.config.commands import PlanOptions
from isotrain.config.layout import Placement
from isotrain.config.resolved import FIXED_CUT_TOKENS
from isotrain.data.cache import TokenCache
from isotrain.data.joined import joined
from isotrain.engine.seeds import generators_restored
from isotrain.errors import InputError, gibibytes
from isotrain.events import Event, Listener, Notice
from isotrain.models.auto_maps import UntrustedCodeError
from isotrain.models.building import Architecture
from isotrain.models.source import Source, load_config, load_tokenizer
from isotrain.results import PlanResult
from isotrain.system import library_logs
from isotrain.system.memory import host_memory
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workers.machine import local_hardware
from isotrain.workloads.recipe import count_steps
from isotrain.workloads.text.alternatives import find_alternatives
from isotrain.workloads.text.assuming import architecture_for, full_steps, possible_tasks
from isotrain.workloads.text.corpora import stand_in
from isotrain.workloads.text.finding import ModelFinder
from isotrain.workloads.text.footprint import checkpoint_bytes
from isotrain.workloads.text.forecast import (
    GIB,
    HOST_RUNTIME,
    Estimate,
    Forecaster,
    Machine,
    Steps,
)
from isotrain.workloads.text.images.costs import classifies_images
from isotrain.workloads.text.inputs import open_inputs
from isotrain.workloads.text.plain_text import training_purpose
from isotrain.workloads.text.rows import open_training_rows
from isotrain.workloads.text.tasks.choosing import infer_from_data
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tokenized import tokenize_all, training_sources
from isotrain.workloads.text.weights import WeightPlanner

_STEPS_SAMPLED, _STEPS_KEPT = 200, 8


def plan(options: PlanOptions, emit: Listener) -> PlanResult:
    """This reads no weights, starts no worker or Ray, and writes only the token cache."""

    def without_notices(event: Event) -> None:  # They are about the data, which --dry-run shows.
        if not isinstance(event, Notice):
            emit(event)

    machine, notes = _machine(options)
    with library_logs.captured(), generators_restored(), ExitStack() as cleanup:
        trusted = options.trust_remote_code
        finder = ModelFinder(cleanup, without_notices, downloads=False, trusted=trusted)
        find = partial(_without_weights, finder)
        model = find(options.model, options.revision, option="--model")
        if _has_data(options) and (options.tokenizer or _can_encode(model)):
            architecture, steps = _from_data(options, find, without_notices)
        else:
            architecture, steps, assumed = _assumed(options, model, find, without_notices)
            notes.append(assumed)
        forecaster = Forecaster(architecture, steps, machine)
        estimate = forecaster.estimate(options)
        recomputes = forecaster.outline(options).model.supports_gradient_checkpointing
        if options.gradient_checkpointing and not recomputes:
            raise InputError(f"{model.name} doesn't support --gradient-checkpointing.")
        notes += _fixed_cut_notes(forecaster, options, estimate)
        alternatives = [] if estimate.fits else find_alternatives(forecaster, options)
    settings, count = estimate.settings, estimate.weights.whole
    return PlanResult(
        fits=estimate.fits,
        peak_bytes=estimate.peak_bytes,
        parts=estimate.parts,
        available_bytes=estimate.available_bytes,
        device=settings.device_type,
        workers=settings.workers,
        strategy=settings.strategy,
        precision=settings.precision,
        pass_tokens=estimate.pass_tokens,
        parameters=sum(count),
        trained_parameters=count.trained,
        alternatives=alternatives,
        notes=notes + _limits(estimate, options),
    )


def _machine(options: PlanOptions) -> tuple[Machine, list[str]]:
    remote, asked = options.address is not None, options.device_memory
    if remote and (asked is None or options.device == "auto"):
        raise InputError(
            "plan doesn't contact the cluster. Describe one of its workers with --device and "
            "--device-memory."
        )
    if asked is not None and options.device == "cuda":
        return Machine("cuda", True, int(asked * GIB), shared=False), []
    if options.device == "cuda" and local_hardware("auto", 1).device_type != "cuda":
        raise InputError("This machine has no GPU. Give a GPU's size in GiB with --device-memory.")
    hardware = local_hardware(options.device, workers_here=1)
    if hardware.device_type == "cuda":
        memory = int(asked * GIB) if asked else hardware.memory_bytes
        return Machine("cuda", hardware.supports_bf16, memory, shared=False), []
    notes = []
    if asked is None:  # This process stands in for the run's, so what it holds counts as free.
        total, available = host_memory()
        memory = min(total, available + psutil.Process().memory_info().rss)
        notes.append(f"{gibibytes(memory)} of this machine's memory is free now.")
    else:
        memory = int(asked * GIB)
        if options.device == "auto":
            notes.append("This is a plan for CPU workers. For GPUs, add --device cuda.")
    if not remote and options.worker_range[0] > 1:
        memory = max(0, memory - HOST_RUNTIME)
        notes.append("The workers and the process that starts them share one machine's memory.")
    return Machine("cpu", False, memory, shared=not remote), notes


def _without_weights(
    find: ModelFinder, name: str, revision: str | None = None, *, option: str, weights: bool = False
) -> Source:
    return find(name, revision, weights=False, option=option)


def _has_data(options: PlanOptions) -> bool:
    return options.train_data is not None or options.mix is not None


def _can_encode(model: Source) -> bool:
    if classifies_images(load_config(model)):
        return True
    try:
        load_tokenizer(model)
    except UntrustedCodeError:
        raise
    except InputError:
        return False
    return True


def _from_data(
    options: PlanOptions, find: "partial[Source]", emit: Listener
) -> tuple[Architecture, Steps]:
    inputs = open_inputs(options, emit, find)
    task, launcher = inputs.task, InProcessLauncher(Placement())
    WeightPlanner(task, inputs.model, options, None)  # It widens the vocabulary for new tokens.
    data = tokenize_all(replace(inputs, held_out={}), launcher, options, emit)
    order, _, total = count_steps(options, training_sources(task, data, options), task.defaults)
    tokens, per_epoch = joined([*data.train.values()]), order.stream.steps_per_epoch
    numbers = range(1, min(total, per_epoch, _STEPS_SAMPLED) + 1)
    samples = [task.lengths(tokens, order.stream.draw(step).rows) for step in numbers]
    samples = nlargest(_STEPS_KEPT, samples, key=np.sum) + nlargest(1, samples, key=np.max)
    in_rows = [each for each in data.train.values() if isinstance(each, TokenCache)]
    if in_rows and total >= per_epoch > _STEPS_SAMPLED:  # The longest row is in some later step.
        longest = max(task.lengths(each, np.arange(len(each))).max() for each in in_rows)
        samples.append(np.append(samples[0][1:], longest))
    return Architecture(task.auto_class, task.config), Steps(samples, total, per_epoch)


def _assumed(
    options: PlanOptions, model: Source, find: "partial[Source]", emit: Listener
) -> tuple[Architecture, Steps, str]:
    config = load_config(model)
    kind, lack = possible_tasks(options, config, model)[0], "There is no --train-data"
    if _has_data(options):
        lack = "The model has no tokenizer to measure the rows with"
        data, _ = open_training_rows(options, training_purpose(options, find), emit)
        if options.task is None:
            named = options.named_columns()
            first = next((each.usable for each in data.values()), stand_in(named))
            kind = infer_from_data(ColumnGuesser(first, named), config)
    options.check_task(kind.name)
    steps = full_steps(kind, options, config, model)
    rows = steps.samples[0]
    assumed = f"{lack}, so this is for {kind.name} with {len(rows):,} " + (
        f"rows of {rows[0]:,} tokens in a step. --task, --global-batch-size and --max-length "
        "change that."
        if kind.reads_text
        else "images in a step. --global-batch-size changes that."
    )
    return architecture_for(kind, options, config), steps, assumed


def _fixed_cut_notes(forecaster: Forecaster, options: PlanOptions, estimate: Estimate) -> list[str]:
    if forecaster.fixed_tokens(options):
        return ["This run has a fixed cut, so --micro-batch-tokens is part of its recipe."]
    if estimate.settings.packed:
        return []
    # Only a trial of the real model can tell whether its rows interact.
    tokens = options.micro_batch_tokens or FIXED_CUT_TOKENS[estimate.settings.device_type]
    fixed = forecaster.estimate(options.model_copy(update={"micro_batch_tokens": tokens}))
    if fixed.fits:
        return []
    return [
        "This assumes that the model treats each row by itself. If the run finds that it doesn't, "
        f"its passes are fixed at {tokens:,} tokens, and a worker needs up to "
        f"{gibibytes(fixed.peak_bytes)}."
    ]


def _limits(estimate: Estimate, options: PlanOptions) -> list[str]:
    copy = gibibytes(checkpoint_bytes(estimate.weights.whole, estimate.settings))
    if estimate.settings.device_type == "cuda":
        return [
            f"Each worker also needs {copy} of its host's memory while it saves a checkpoint.",
            "Estimates for GPUs have not been compared with a run on a GPU.",
        ]
    if "checkpoint" not in estimate.parts:
        return [
            f"If the run takes over {options.save_minutes:g} minutes or is stopped, it saves a "
            f"checkpoint on the way, which takes up to {copy} more."
        ]
    return []
