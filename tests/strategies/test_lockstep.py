"""A model whose path depends on its data trains correctly, or is stopped with the reason."""

from functools import partial

import pytest

from isotrain.config.registry import STRATEGIES
from isotrain.errors import RunError
from isotrain.workers import group
from tests.strategies.cases import Case
from tests.strategies.harness import assert_matches, on_workers, open_strategy, take_step, train

ADAMW = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.3}
EXPLANATION = r"path depends on its data.*heads\.[01].*heads\.[01].*--strategy ddp"


@pytest.mark.parametrize(
    ("strategy", "workers"), [("ddp", 2), ("zero1", 2), *((name, 1) for name in STRATEGIES)]
)
def test_any_path_is_trained_where_workers_need_not_keep_in_step(pool, strategy, workers):
    case = Case("forked-blocks", **ADAMW, micro_batches=(2, 1, 1, 3), heads=(0, 1))
    assert_matches(on_workers(pool, workers, partial(train, strategy, case)), case)


@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
@pytest.mark.parametrize("model", ["forked", "forked-blocks", "reordered"])
def test_workers_on_different_paths_are_all_told_why_they_stop(pool, strategy, model):
    def first_step():
        case = Case(model, micro_batches=(2,), heads=(0, 1))
        with open_strategy(strategy, case) as opened, pytest.raises(RunError, match=EXPLANATION):
            take_step(opened, case, 0)
        return group.gather("stopped")

    assert on_workers(pool, 2, first_step) == ["stopped", "stopped"]


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_later_change_of_path_is_caught_before_weights_are_gathered(pool, strategy):
    def second_step():
        case = Case("forked-blocks", micro_batches=(2, 2), heads=(0, 0, 1, 1))
        with open_strategy(strategy, case) as opened:
            take_step(opened, case, 0)
            with pytest.raises(RunError) as caught:
                take_step(opened, case, 1)
        return str(caught.value)

    assert "reached heads.1 where another reached heads.0" in on_workers(pool, 2, second_step)


@pytest.mark.full  # Each case costs the pool a group of workers.
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_one_worker_leaving_the_path_ends_the_job_with_its_reason(pool, strategy):
    case = Case("forked-blocks", micro_batches=(2, 2), heads=(0, 0, 0, 1))
    with pytest.raises(RunError, match=EXPLANATION):
        on_workers(pool, 2, partial(train, strategy, case))
