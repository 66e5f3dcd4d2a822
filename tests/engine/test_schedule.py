import pytest
import torch
import transformers

from isotrain.engine.schedule import Schedule


@pytest.mark.parametrize("decay", ["linear", "cosine", "constant"])
@pytest.mark.parametrize("warmup", [0, 2, 10, 15])
def test_rates_equal_those_of_transformers(decay, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    name = "constant_with_warmup" if decay == "constant" else decay
    theirs = transformers.get_scheduler(name, optimizer, warmup, 10)
    for step in range(1, 11):
        assert Schedule(decay, 0.3, warmup, 10).rate(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
