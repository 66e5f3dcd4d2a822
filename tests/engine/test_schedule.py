import pytest
import torch
import transformers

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
