"""Every strategy, on any number of workers, against a plain PyTorch loop."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from isotrain.config.registry import STRATEGIES
from isotrain.workers import group
from tests.strategies.cases import ARCHITECTURES, Case
from tests.strategies.harness import (
    assert_matches,
    grid,
    on_workers,
    open_strategy,
    reference,
    take_step,
    train,
)

ADAMW = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.3}
CASES = {
    "odd-sgd": Case("odd"),
    "odd-adamw": Case("odd", **ADAMW),
    "odd-clipped": Case("odd", learning_rate=1.0, max_grad_norm=0.01, weight_decay=0.1),
    "tied-sgd": Case("gpt2"),
    "tied-20-steps": Case("gpt2", micro_batches=(5, 3, 4, 1) * 5),
    "tied-adamw-checkpointing": Case("gpt2", **ADAMW, max_grad_norm=0.5, checkpointing=True),
    # One step, since a weight that differs in its last bit may round to another bf16 number.
    "tied-bf16": Case("gpt2", bf16=True, micro_batches=(5,)),
    "lora": Case("lora", **ADAMW),
    "lora-bf16-checkpointing": Case(
        "lora", bf16=True, frozen_dtype=torch.bfloat16, checkpointing=True, micro_batches=(5,)
    ),
}
PAIRS = [
    (strategy, 1 + (row + column) % 3, name)
    for row, strategy in enumerate(STRATEGIES)
    for column, name in enumerate(name for name in CASES if name.startswith("odd"))
] + [
    # transformers is slow to import, so only this process and one group do.
    (strategy, 1 if (row + column) % 4 == 0 else 2, name)
    for row, strategy in enumerate(STRATEGIES)
    for column, name in enumerate(
        ["tied-sgd", "tied-adamw-checkpointing", "tied-bf16", "lora-bf16-checkpointing"]
    )
]


@pytest.mark.parametrize(("strategy", "workers", "name"), grid(PAIRS, STRATEGIES, (1, 2, 3), CASES))
def test_training_and_evaluation_equal_plain_pytorch(pool, strategy, workers, name):
    outcome = on_workers(pool, workers, partial(train, strategy, CASES[name]))
    assert_matches(outcome, CASES[name])


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_common_architectures_equal_plain_pytorch(pool, strategy, architecture):
    case = Case(architecture, micro_batches=(3, 2), checkpointing=architecture != "albert")
    assert_matches(on_workers(pool, 2, partial(train, strategy, case)), case)


def test_the_cases_would_show_a_backend_that_clips_or_steps_unused_weights():
    assert max(reference(CASES["tied-sgd"]).norms) > 1.1  # DeepSpeed would clip at 1.
    assert min(reference(CASES["odd-clipped"]).norms) > 0.1
    assert "unused.weight" not in reference(CASES["odd-adamw"]).optimizer_steps


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("limit", [0.0, 1.0])
def test_one_workers_non_finite_gradient_shows_in_every_workers_norm(pool, strategy, limit):
    def norms():
        case = Case("odd", max_grad_norm=limit)
        with open_strategy(strategy, case) as opened:
            _, norm = take_step(opened, case, 0, scale=math.nan if group.rank() == 1 else 1.0)
        return group.gather(norm)

    assert [math.isfinite(norm) for norm in on_workers(pool, 2, norms)] == [False, False]


LAYOUTS = [("zero3", 2), ("ddp", 1), ("fsdp", 3), ("zero1", 2), ("zero2", 3), ("fsdp", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shift"),
    grid([("odd-adamw", 0), ("odd-adamw", 3)], ["odd-adamw", "odd-sgd", "lora"], range(6)),
)
def test_a_run_that_changes_layout_at_every_step_equals_an_unbroken_one(pool, name, shift):
    case = replace(CASES[name], micro_batches=(5, 3, 4, 1, 2, 3))
    outcome = None
    for step, (strategy, workers) in enumerate(LAYOUTS[shift:] + LAYOUTS[:shift], 1):
        outcome = on_workers(
            pool, workers, partial(train, strategy, case, stop=step, after=outcome)
        )
    assert_matches(outcome, case)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resuming_on_the_same_layout_gives_identical_bytes(pool, strategy):
    run = partial(train, strategy, CASES["odd-adamw"])
    unbroken, resumed = on_workers(pool, 3, lambda: (run(), run(after=run(stop=2))))
    torch.testing.assert_close(resumed.tensors, unbroken.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_parameter_resumes_with_its_own_step_count(pool, strategy):
    case = Case("forked", **ADAMW, micro_batches=(2,) * 5, heads=(0, 0, 0, 0, 1, 1, 0, 0, 1, 1))
    saved = train("ddp", case, stop=3)
    assert set(saved.optimizer_steps.values()) == {1, 2, 3}
    case_from_here = replace(case, heads=(0, 0, 0, 0, 1, 1, 0, 0, 0, 0))
    outcome = on_workers(pool, 2, partial(train, strategy, case_from_here, after=saved))
    assert_matches(outcome, case_from_here)
