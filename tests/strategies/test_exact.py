"""The exact forms of ddp and fsdp give the same bits as each other, on any number of workers."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from isotrain import RunError
from isotrain.workers.machine import torch_threads
from tests.strategies import cases
from tests.strategies.cases import Case
from tests.strategies.harness import (
    assert_matches,
    grid,
    on_workers,
    open_strategy,
    take_step,
    train,
)

ADAMW = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.02}
BF16 = {"bf16": True, "frozen_dtype": torch.bfloat16}
CASES = {
    "odd": Case("odd", max_grad_norm=0.05),
    "odd-bf16": Case("odd", **ADAMW, **BF16),
    "skips": Case("skips", **ADAMW),
    "lora": Case("lora", **ADAMW, **BF16),
    "gpt2": Case("gpt2", **ADAMW),
    "bart": Case("bart", **ADAMW),
    "half-gathers": Case("llama", **ADAMW, **BF16, known_family=True),
    **{name: Case(name, **ADAMW) for name in cases.ARCHITECTURES},
}
CASES = {name: replace(case, exact=True) for name, case in CASES.items()}


def bits(outcome):
    tensors = {key: values.numpy().tobytes() for key, values in outcome.tensors.items()}
    return outcome.losses, outcome.norms, outcome.optimizer_steps, tensors


def trained(pool, strategy, workers, case, **more):
    with torch_threads(1):  # As the pool's workers have.
        return on_workers(pool, workers, partial(train, strategy, case, **more))


@pytest.mark.parametrize(
    ("name", "workers"),
    grid(
        [("odd", 4), ("odd-bf16", 2), ("skips", 3), ("bart", 2), ("deberta-v2", 3), ("lora", 3)],
        CASES,
        [1, 2, 3, 4],
    ),
)
def test_both_strategies_give_one_workers_bits(pool, name, workers):
    alone = trained(pool, "ddp", 1, CASES[name])
    assert min(alone.norms) > CASES[name].max_grad_norm
    for strategy in ("ddp", "fsdp"):
        assert bits(trained(pool, strategy, workers, CASES[name])) == bits(alone)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_sum_is_that_of_plain_gradient_accumulation_in_every_bit(pool, strategy):
    case = Case("odd", exact=True)
    with patch.object(torch.optim, "SGD", partial(torch.optim.SGD, fused=True)), torch_threads(1):
        expected = cases.reference(case)
    assert bits(trained(pool, strategy, 3, case))[3] == bits(expected)[3]


@pytest.mark.parametrize("name", ["skips", "bert"])
def test_clipping_and_adamw_match_plain_pytorch(pool, name):
    assert_matches(trained(pool, "fsdp", 3, CASES[name]), CASES[name])


def test_a_run_that_changes_layout_at_every_step_keeps_its_bits(pool):
    case, outcome = CASES["skips"], None
    for step, layout in enumerate([("fsdp", 3), ("ddp", 2), ("fsdp", 4), ("fsdp", 2)], 1):
        outcome = trained(pool, *layout, case, stop=step, after=outcome)
    assert bits(outcome) == bits(trained(pool, "ddp", 1, case))


@pytest.mark.parametrize("model", ["forked", "reentrant", "skips-in-a-list"])
def test_ddp_allows_any_path(pool, model):
    case = Case(model, **ADAMW, heads=(0, 0, 0, 0, 0, 1, 0, 1), exact=True)
    outcome = trained(pool, "ddp", 3, case)
    assert bits(outcome) == bits(trained(pool, "ddp", 1, case))
    assert_matches(outcome, case)


@pytest.mark.parametrize(
    ("model", "message"), [("reentrant", "use_reentrant=False"), ("skips-in-a-list", "in.* a list")]
)
def test_fsdp_refuses_what_it_would_round_differently(model, message):
    with pytest.raises(RunError, match=message):
        train("fsdp", Case(model, exact=True))


def test_fsdp_keeps_only_its_share_of_the_gradients(pool):
    def held():
        case = CASES["skips"]
        with open_strategy("fsdp", case) as strategy:
            sizes = []

            def update(*arguments, real=strategy.update):
                assert all(p.grad is None for p in strategy._gathered_names)
                sizes.append(sum(map(len, strategy._totals.values())))
                return real(*arguments)

            with patch.object(strategy, "update", update):
                take_step(strategy, case, 0)
        return sizes[0] / sum(p.numel() for p in case.build().parameters())

    assert 0.25 < on_workers(pool, 4, held) < 0.3
