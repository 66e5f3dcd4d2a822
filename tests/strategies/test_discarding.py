"""A worker that runs out of memory starts its share of the step again, on its own."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from isotrain.workers import group
from tests.strategies.cases import Case, Outcome
from tests.strategies.harness import (
    ON_CPU,
    assert_matches,
    evaluate,
    join,
    on_workers,
    open_strategy,
    take_step,
)

CASE = Case("odd", "adamw", learning_rate=1e-3, weight_decay=0.3)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def fail_partway(strategy):
    """The second backward pass fails when the head has its gradient, and the embedding doesn't."""
    strategy.backward(strategy.forward(CASE.batch(0, 1), ON_CPU)[0], last=False)
    hook = strategy.objective.model.embedding.weight.register_hook(run_out_of_memory)
    with hook, pytest.raises(torch.OutOfMemoryError):
        strategy.backward(strategy.forward(CASE.batch(0, 2), ON_CPU)[0], last=False)


def fail_at_the_end_of_the_last_pass(strategy, step):
    passes = iter(range(len(CASE.batches(step)[:: group.world_size()]) - 1, -1, -1))

    def fail_in_last(_gradient):
        if next(passes) == 0:
            assert sending.called
            run_out_of_memory()

    with (
        strategy.objective.model.embedding.weight.register_hook(fail_in_last),
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sending,
        pytest.raises(torch.OutOfMemoryError),
    ):
        take_step(strategy, CASE, step)


@pytest.mark.parametrize(("name", "workers"), [("ddp", 1), ("ddp", 2), ("zero1", 2)])
def test_discarded_passes_leave_no_trace(pool, name, workers):
    def train():
        steps, evaluations = [], []
        with open_strategy(name, CASE) as strategy:
            for step in range(len(CASE.micro_batches)):
                evaluations.append(evaluate(strategy, CASE))
                if group.rank() == step % workers:
                    fail_partway(strategy)
                    assert strategy.discard_gradients()
                steps.append(take_step(strategy, CASE, step))
            return Outcome(*zip(*steps, strict=True), evaluations, *join(strategy.state()))

    assert_matches(on_workers(pool, workers, train), CASE)


def test_buckets_that_left_before_the_last_pass_failed_count_once(pool):
    def train():
        steps, evaluations = [], []
        with open_strategy("ddp", CASE) as strategy:
            for step in range(len(CASE.micro_batches)):
                evaluations.append(evaluate(strategy, CASE))
                if group.rank() == 0:
                    fail_at_the_end_of_the_last_pass(strategy, step)
                    assert strategy.discard_gradients()
                steps.append(take_step(strategy, CASE, step))
            return Outcome(*zip(*steps, strict=True), evaluations, *join(strategy.state()))

    assert_matches(on_workers(pool, 2, train), CASE)


def test_a_finished_share_is_already_being_summed_and_cannot_be_discarded(pool):
    def finish_and_discard():
        with open_strategy("ddp", CASE) as strategy:
            strategy.backward(strategy.forward(CASE.batch(0, 0), ON_CPU)[0], last=True)
            discarded = strategy.discard_gradients()
            strategy.update(0.0, torch.zeros(1))
        return discarded

    assert on_workers(pool, 2, finish_and_discard) is False


def test_a_strategy_whose_workers_keep_in_step_refuses():
    with open_strategy("fsdp", CASE) as strategy:
        assert not strategy.discard_gradients()
