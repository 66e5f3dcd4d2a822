"""Set up the model, strategy and data feed that train a workload, one step at a time."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import nn

from isotrain.engine.feed import Examples, Feed
from isotrain.engine.order import RowOrder
from isotrain.engine.plan import Budget, Sharing, make_micro_batches
from isotrain.engine.schedule import Schedule
from isotrain.engine.seeds import draws_random_numbers, generators_restored, seed_everything
from isotrain.engine.step import Stepper
from isotrain.events import Activity, Listener, Notice
from isotrain.runs.record import RunRecord
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.objective import Objective
from isotrain.workers import group
from isotrain.workers.process import attention_for_varying_shapes
from isotrain.workloads.base import Workload

_STEPS_SAMPLED_FOR_IDLING = 8


@contextmanager
def open_stepper(
    workload: Workload, record: RunRecord, strategy_name: str, device: torch.device, emit: Listener
) -> Iterator[Stepper]:
    """All workers call this together. It neither reads nor writes the run folder."""
    recipe, examples = record.recipe, workload.examples("train_data")
    assert examples is not None
    order = RowOrder(len(examples), recipe.global_batch_size, recipe.seed)
    budget = Budget(recipe.micro_batch_limit, recipe.min_micro_batches)
    _warn_of_idle_workers(examples, order, budget, emit)
    autocast = torch.bfloat16 if recipe.precision == "bf16" else None

    def build() -> Objective:
        seed_everything(recipe.seed, "weights")
        model, loss, packed = workload.build(emit)
        _warn_of_running_statistics(model, emit)
        return Objective(model, loss, autocast, packed).train()

    emit(Activity("Loading the model"))
    setup = Setup(build, workload.update_rule(recipe), device, autocast or torch.float32)
    with (
        generators_restored(),
        torch.enable_grad(),
        attention_for_varying_shapes(),
        closing(strategy_class(strategy_name, exact=recipe.exact)(setup)) as strategy,
    ):
        packed = strategy.objective.packed
        joins = packed and strategy.may_join and not _collates_at_random(examples, order)
        sharing, last = Sharing(packed, joins, strategy.lockstep), record.total_steps
        loaders = workload.loader_processes
        feed = Feed(examples, order, recipe.seed, budget, device, sharing, loaders, last)
        with closing(feed):
            yield Stepper(strategy, feed, Schedule(recipe, last))


def _collates_at_random(examples: Examples, order: RowOrder) -> bool:
    """If so, micro-batches must not be joined: the draws would depend on the worker count."""
    draw = order.draw(1)
    items = examples.read(draw)
    return draws_random_numbers(lambda: examples.collate(items, draw))


def _warn_of_idle_workers(
    examples: Examples, order: RowOrder, budget: Budget, emit: Listener
) -> None:
    workers = group.world_size()
    full_steps = max(1, order.rows // order.global_batch_size)
    steps = map(order.rows_of, range(1, min(full_steps, _STEPS_SAMPLED_FOR_IDLING) + 1))
    fewest = min(len(make_micro_batches(rows, examples.lengths(rows), budget)) for rows in steps)
    if fewest < workers:
        too_small = order.global_batch_size < workers
        setting = "--global-batch-size and " * too_small + "--min-micro-batches"
        emit(
            Notice(
                f"Steps have as few as {fewest} micro-batches, so {workers - fewest} of "
                f"{workers} workers will idle. Raise {setting} to {workers} to use them all."
            )
        )


def _warn_of_running_statistics(model: nn.Module, emit: Listener) -> None:
    names = [n for n, m in model.named_modules() if getattr(m, "track_running_stats", False)]
    if names:
        emit(
            Notice(
                f"{names[0]}{f' and {len(names) - 1} more layers' if names[1:] else ''}: running "
                "statistics come from the first worker's micro-batches only, so they and the "
                "evaluation scores depend on the worker count. The trained weights don't."
            )
        )
