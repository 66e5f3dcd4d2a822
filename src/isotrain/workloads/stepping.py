"""Set up the model, strategy and data feed that train a workload, one step at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from isotrain.config.resolved import ResolvedRecipe
from isotrain.engine.feed import Examples, Feed
from isotrain.engine.order import Stream
from isotrain.engine.plan import Budget, Sharing, cut_step
from isotrain.engine.running_stats import RunningStatistics, gains_beside_statistics
from isotrain.engine.schedule import Schedule
from isotrain.engine.seeds import draws_random_numbers, generators_restored, seed_everything
from isotrain.engine.step import Stepper
from isotrain.events import Activity, Listener, Notice
from isotrain.models.compiling import compiled
from isotrain.runs.record import RunRecord
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.objective import Objective
from isotrain.workers import group
from isotrain.workers.process import kernels_for, prompt_release, reusing_memory
from isotrain.workloads.base import Traits, Workload
from isotrain.workloads.ordering import DataOrder

_STEPS_SAMPLED_FOR_IDLING = 8


@dataclass(frozen=True)
class Execution:
    """The layout options that workers act on."""

    strategy: str
    compile: bool = False
    gradient_checkpointing: bool = False
    pass_tokens: int | None = None
    """After a pass has run out of memory, this replaces --micro-batch-tokens."""
    stop_after: int | None = None
    """For a sweep: save and stop at the first evaluation at or after this step."""


@contextmanager
def open_stepper(
    workload: Workload,
    record: RunRecord,
    execution: Execution,
    device: torch.device,
    emit: Listener,
) -> Iterator[Stepper]:
    """All workers call this together. It neither reads nor writes the run folder."""
    recipe, examples = record.recipe, workload.examples("train_data")
    assert examples is not None
    order = DataOrder.of(record, len(examples)).stream
    autocast = torch.bfloat16 if recipe.precision == "bf16" else None
    announce = emit if group.rank() == 0 else lambda event: None

    def build() -> Objective:
        seed_everything(recipe.seed, "weights")
        model, loss, packed = workload.build(announce)
        setup.held_in_fp32.update(gains_beside_statistics(model))
        return Objective(model, loss, autocast, packed).train()

    announce(Activity("Loading the model"))
    setup = Setup(build, workload.update_rule(recipe), device, autocast or torch.float32)
    with (
        generators_restored(),
        torch.enable_grad(),
        kernels_for(recipe.precision),
        closing(strategy_class(execution.strategy, exact=recipe.exact)(setup)) as strategy,
        ExitStack() as cleanup,
    ):
        if execution.gradient_checkpointing:
            cleanup.enter_context(prompt_release(device, even_alone=True))
        elif execution.strategy == "ddp":
            cleanup.enter_context(reusing_memory(device))
        # NCCL takes its buffers at its first use, which must come before free memory is measured.
        group.sum_in_place(torch.zeros(1, device=device))
        traits = workload.examine(strategy, execution.strategy, device, announce)
        strategy.objective.packed = traits.packed
        statistics = RunningStatistics()
        statistics.watch([strategy.objective.model])
        if execution.compile:
            cleanup.enter_context(compiled(strategy.objective.model))
        if fixed_cut := _why_the_cut_is_fixed(recipe, traits, examples, order):
            announce(Notice(f"The micro-batch sizes are part of the recipe, because {fixed_cut}."))
            budget = Budget(recipe.micro_batch_limit, recipe.min_micro_batches)
        else:
            tokens = execution.pass_tokens or recipe.micro_batch_tokens or traits.fitting_tokens
            budget = Budget(min(filter(None, group.gather(tokens))))
        coupling = traits.coupling
        sharing = Sharing(
            not fixed_cut, traits.packed, strategy.lockstep, recipe.exact, coupling is not None
        )
        _warn_of_idle_workers(examples, order, budget, sharing, announce)

        loaders, last = workload.loader_processes, record.total_steps
        feed = Feed(examples, order, recipe.seed, budget, device, sharing, loaders, last)
        cleanup.enter_context(closing(feed))
        schedule, keys_dropout = Schedule(recipe, last), not traits.rows_interact
        yield Stepper(
            strategy,
            feed,
            schedule,
            fixed_cut,
            keys_dropout,
            emit,
            coupling=coupling,
            statistics=statistics,
        )


def _why_the_cut_is_fixed(
    recipe: ResolvedRecipe, traits: Traits, examples: Examples, order: Stream
) -> str | None:
    if traits.rows_interact:
        return traits.rows_interact
    if recipe.exact:
        return "--exact needs every sum to round alike"
    draw = order.draw(1)
    items = examples.read(draw)
    if draws_random_numbers(lambda: examples.collate(items, draw)):
        return "the task draws random numbers for each micro-batch"
    return None


def _warn_of_idle_workers(
    examples: Examples, order: Stream, budget: Budget, sharing: Sharing, emit: Listener
) -> None:
    workers, rows = group.world_size(), len(order.draw(1).rows)
    fewest, unit, settings = rows, "rows", ["--global-batch-size"] * (rows < workers)
    if not sharing.free_cut and workers > 1:
        full_steps = min(max(1, len(examples) // rows), _STEPS_SAMPLED_FOR_IDLING)
        steps = (order.draw(step).rows for step in range(1, full_steps + 1))
        fewest = min(len(cut_step(examples.lengths(each), budget, sharing)) for each in steps)
        unit, settings = "micro-batches", [*settings, "--min-micro-batches"]
    if fewest < workers:
        emit(
            Notice(
                f"Steps have as few as {fewest} {unit}, so {workers - fewest} of {workers} "
                f"workers will idle. Raise {' and '.join(settings)} to {workers} to use them all."
            )
        )
