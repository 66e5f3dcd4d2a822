"""What ddp sends, and when. test_equivalence.py has idle workers and unused or tied weights."""

from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from isotrain.config.recipe import Optimization
from isotrain.errors import RunError
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.objective import LossOutput, Objective
from isotrain.strategies.optimizer import UpdateRule
from tests.strategies.cases import Case, Odd
from tests.strategies.harness import (
    ON_CPU,
    assert_matches,
    on_workers,
    open_strategy,
    take_step,
    train,
)


def sizes_sent(sending):
    return [call.args[0].numel() for call in sending.call_args_list]


def test_buckets_leave_during_the_last_pass_and_an_unused_layer_delays_none(pool):
    def sent_before_the_first_layer():
        case, counts = Case("odd", micro_batches=(4,)), []
        with (
            open_strategy("ddp", case) as strategy,
            patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sending,
        ):
            table = strategy.objective.model.embedding.weight
            table.register_hook(lambda _: counts.append(sizes_sent(sending)))
            take_step(strategy, case, 0)
        return counts

    # The head, the unused layer and the last two layers fill the first bucket.
    first = 11 + 22 + 3 + 9 + 2 + 10 + 5 + 25
    assert on_workers(pool, 2, sent_before_the_first_layer) == [[], [first]]


def test_only_the_rows_that_some_worker_looked_up_are_summed(pool):
    case = Case("bert", "adamw", 1e-3, max_grad_norm=0.5, micro_batches=(2, 1))

    def train_and_record():
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sending:
            outcome = train("ddp", case)
        return outcome, [tuple(call.args[0].shape) for call in sending.call_args_list]

    outcome, shapes = on_workers(pool, 2, train_and_record)
    assert_matches(outcome, case)
    # The words' table is tied, so all its rows have gradients. The others: token types, positions.
    tables = [shape[0] for shape in shapes if len(shape) == 2]
    assert tables == [37, 19, 1, 37, 19, 1]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_equals_plain_pytorch(pool):
    case = Case("reentrant")
    assert_matches(on_workers(pool, 2, partial(train, "ddp", case)), case)


def test_a_gradient_that_comes_after_its_bucket_left_stops_the_run(pool):
    def backward_inside_a_hook():
        case = Case("odd")
        with open_strategy("ddp", case) as strategy:
            model = strategy.objective.model
            late = model.head.bias.sum()
            model.embedding.weight.register_hook(lambda _: late.backward())
            with pytest.raises(RunError) as caught:
                strategy.backward(strategy.forward(case.batch(0, 0), ON_CPU)[0], last=True)
            strategy.update(0.0, torch.zeros(1))
        return str(caught.value)

    assert "a backward pass of its own" in on_workers(pool, 2, backward_inside_a_hook)


@pytest.mark.parametrize("passes", [0, 2])
def test_a_step_reads_nothing_from_the_device_even_with_unused_weights(passes):
    """Reading a tensor on the meta device raises, where on a GPU it would wait."""
    device = torch.device("meta")

    class PlainRule(UpdateRule):
        def build(self, model):  # The fused optimisers refuse this device.
            return torch.optim.SGD(model.parameters())

    class OnMeta(Setup):
        def materialize(self, parameter):
            assert parameter.is_meta

    def build():
        return Objective(Odd().to(device), lambda m, x, _: LossOutput(m(x, 0).sum()), None)

    setup = OnMeta(build, PlainRule(Optimization(max_grad_norm=1.0)), device)
    tokens = torch.zeros(2, 3, dtype=torch.int64, device=device)
    with closing(strategy_class("ddp")(setup)) as strategy:
        for index in range(passes):
            strategy.backward(strategy.forward(tokens, ON_CPU)[0], last=index == 1)
        norm, totals = strategy.update(0.1, torch.zeros(3, device=device), divisor=2.0)
    assert (norm.shape, totals.shape, totals.device) == ((), (3,), device)
