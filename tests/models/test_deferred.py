import copy
import pickle

import pytest
import torch
from torch import nn

from isotrain.models.deferred import defer, values_of

VALUES = torch.arange(6.0).view(2, 3)


@pytest.fixture
def made():
    return []


@pytest.fixture
def layer(made):
    layer = nn.Linear(3, 2, bias=False)
    layer.weight = nn.Parameter(defer(VALUES, lambda: made.append(1) or VALUES.clone()))
    return layer


def test_describing_or_freezing_a_weight_does_not_make_it(layer, made):
    weight = layer.requires_grad_(False).state_dict()["weight"]
    assert (weight.shape, weight.dtype, len(weight), weight.numel()) == ((2, 3), VALUES.dtype, 2, 6)
    assert torch.cat([torch.stack([weight, weight])] * 2, dim=1).shape == (2, 4, 3)
    assert (made, layer.weight.requires_grad) == ([], False)


def test_the_first_use_makes_an_ordinary_parameter_even_in_inference_mode(layer, made):
    weight = layer.weight
    with torch.inference_mode():
        assert layer(torch.ones(3)).tolist() == [3, 12]
    layer(torch.ones(3)).sum().backward()
    assert (type(weight), made, weight.grad.tolist()) == (nn.Parameter, [1], [[1] * 3] * 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_values(layer, duplicate):
    weight = duplicate(layer).weight
    assert (type(weight), weight.tolist()) == (nn.Parameter, VALUES.tolist())


def test_a_write_to_the_state_dict_reaches_the_weight(layer):
    layer.state_dict()["weight"].mul_(2)
    assert torch.equal(layer.weight, 2 * VALUES)


def test_replaced_values_are_never_made(layer, made):
    layer.weight.data = torch.ones(2, 3)
    assert (layer.weight.sum().item(), made) == (6, [])


def test_reading_keeps_nothing(layer, made):
    assert all(torch.equal(values_of(layer.weight), VALUES) for _ in range(2))
    assert made == [1, 1]
