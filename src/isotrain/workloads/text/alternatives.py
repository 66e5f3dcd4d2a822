"""Search for the options under which a run that is too large would fit."""

from collections.abc import Iterator
from typing import Any

from isotrain.config.commands import TrainOptions
from isotrain.errors import InputError
from isotrain.results import Alternative
from isotrain.workloads.text.forecast import Forecaster, settings_of

Changes = dict[str, Any]

_MOST_WORKERS = 1024
_LORA_RANK = 16
_FEWEST_TOKENS = 64


def find_alternatives(forecaster: Forecaster, options: TrainOptions) -> list[Alternative]:
    """The first layout that fits and keeps the model, then recipes that fit on these workers."""
    found = [_first_that_fits(forecaster, options, {}, _worker_counts(forecaster, options))]
    workers = options.worker_range[0]
    if found[0] is None or found[0].options.get("workers", 0) > workers:
        cuts = _smaller_cuts(forecaster.fixed_tokens(options))
        fitting = (_first_that_fits(forecaster, options, cut, [workers]) for cut in cuts)
        found.append(next(filter(None, fitting), None))
        for recipe in _recipes(forecaster, options):
            found.append(_first_that_fits(forecaster, options, recipe, [workers]))
    return [alternative for alternative in found if alternative is not None]


def _first_that_fits(
    forecaster: Forecaster, options: TrainOptions, recipe: Changes, worker_counts: list[int]
) -> Alternative | None:
    try:
        forecaster.outline(options.model_copy(update=recipe))
    except InputError:  # Not every model can be adapted or quantised.
        return None
    for workers in worker_counts:
        for layout in _layouts(forecaster, options, workers):
            estimate = forecaster.estimate(options.model_copy(update=recipe | layout))
            if estimate.fits:
                sizes = estimate.peak_bytes, estimate.pass_tokens
                return Alternative(recipe | layout, *sizes, changes_model=bool(recipe))
    return None


def _worker_counts(forecaster: Forecaster, options: TrainOptions) -> list[int]:
    """More GPUs bring more memory. Workers on one CPU only divide what there is."""
    workers = options.worker_range[0]
    powers = [2**power for power in range(_MOST_WORKERS.bit_length())]
    if forecaster.machine.shared:
        return [workers, *(count for count in reversed(powers) if count < workers)]
    return [workers, *(count for count in powers if count > workers)]


def _layouts(forecaster: Forecaster, options: TrainOptions, workers: int) -> Iterator[Changes]:
    """From the fastest to the smallest."""
    resized = {} if workers == options.worker_range[0] else {"workers": workers}
    passes: list[Changes] = [{}]
    if options.micro_batch_tokens and not forecaster.fixed_tokens(options):
        passes.append({"micro_batch_tokens": None})
    recomputes = forecaster.outline(options).model.supports_gradient_checkpointing
    if recomputes and not options.gradient_checkpointing:
        passes.append(passes[-1] | {"gradient_checkpointing": True})
    strategies: list[Changes] = [{}]
    if workers > 1 and options.strategy != "fsdp":
        strategies.append({"strategy": "fsdp"})
    for changes in passes:
        for strategy in strategies:
            yield resized | strategy | changes


def _smaller_cuts(fixed_tokens: int | None) -> Iterator[Changes]:
    tokens = fixed_tokens or 0
    while (tokens := tokens // 2) >= _FEWEST_TOKENS:
        yield {"micro_batch_tokens": tokens}


def _recipes(forecaster: Forecaster, options: TrainOptions) -> Iterator[Changes]:
    machine = forecaster.machine
    if machine.supports_bf16 and settings_of(options, machine).precision == "fp32":
        yield {"precision": "bf16"}
    if options.from_scratch:
        return
    lora = {} if options.lora_rank else {"lora_rank": _LORA_RANK}
    if lora:
        yield lora
    if not options.quantize:
        yield lora | {"quantize": "nf4"}
