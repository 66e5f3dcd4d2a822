from functools import partial

import pytest
import torch
import transformers
from transformers import optimization

from isotrain.config.resolved import ResolvedRecipe
from isotrain.engine.schedule import Schedule


@pytest.mark.parametrize("decay", ["linear", "cosine", "constant"])
@pytest.mark.parametrize("warmup", [0, 2, 10, 15])
def test_rates_equal_those_of_transformers(decay, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    name = "constant_with_warmup" if decay == "constant" else decay
    theirs = transformers.get_scheduler(name, optimizer, warmup, 10)
    recipe = ResolvedRecipe.model_construct(
        lr_scheduler=decay, learning_rate=0.3, warmup_steps=warmup
    )
    for step in range(1, 11):
        assert Schedule(recipe, 10).rate(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def rates(steps, **settings):
    recipe = ResolvedRecipe.model_construct(learning_rate=0.3, **settings)
    return [Schedule(recipe, steps).rate(step) for step in range(1, steps + 1)]


def their_rates(make, steps, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    (factor,) = make(optimizer, num_warmup_steps=warmup, num_training_steps=steps).lr_lambdas
    return [0.3 * factor(done) for done in range(steps)]


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(
    ("decay", "make"),
    [
        ("linear", partial(optimization.get_polynomial_decay_schedule_with_warmup, lr_end=0.03)),
        ("cosine", partial(optimization.get_cosine_with_min_lr_schedule_with_warmup, min_lr=0.03)),
    ],
)
def test_a_decay_to_a_floor_equals_that_of_transformers(decay, make, warmup):
    ours = rates(12, lr_scheduler=decay, warmup_steps=warmup, min_learning_rate=0.03)
    assert ours == pytest.approx(their_rates(make, 12, warmup))


@pytest.mark.parametrize("floor", [0, 0.03])
@pytest.mark.parametrize(("warmup", "decay"), [(0, 12), (3, 0), (3, 1), (3, 4), (3, 9), (12, 0)])
def test_wsd_equals_that_of_transformers_but_warms_up_from_zero(warmup, decay, floor):
    make = partial(optimization.get_wsd_schedule, num_decay_steps=decay, decay_type="linear")
    expected = their_rates(make, 12, warmup)[:warmup]
    expected += their_rates(partial(make, min_lr_ratio=floor / 0.3), 12, warmup)[warmup:]
    settings = {"warmup_steps": warmup, "decay_steps": decay, "min_learning_rate": floor}
    assert rates(12, lr_scheduler="wsd", **settings) == pytest.approx(expected)


def test_until_its_decay_wsd_has_the_very_rates_of_a_constant_schedule():
    wsd = rates(12, lr_scheduler="wsd", warmup_steps=3, decay_steps=4, min_learning_rate=0.07)
    assert wsd[:9] == rates(100, lr_scheduler="constant", warmup_steps=3)[:9]


def test_without_a_floor_the_rates_keep_the_bits_that_stored_runs_have():
    assert rates(7, lr_scheduler="linear", warmup_steps=0) == [0.3 * (1 - n / 7) for n in range(7)]
