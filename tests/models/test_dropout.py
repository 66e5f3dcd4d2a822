"""Masks by row have the statistics of independent draws, and ignore the rest of their pass."""

import math
import threading

import pytest
import torch
from torch.nn import functional

from isotrain.engine.seeds import derive, scrambled
from isotrain.errors import RunError
from isotrain.models.dropout import RowMasks

CPU = torch.device("cpu")


def masks(places, step=1, seed=0):
    return RowMasks(scrambled(derive(seed, step), places), CPU).applied()


def drops(shape, rate, calls=1, **key):
    with masks(range(shape[0]), **key):
        return torch.stack([functional.dropout(torch.ones(shape), rate) == 0 for _ in range(calls)])


def assert_uncorrelated(one, other):
    """Five standard errors of the correlation between two independent samples."""
    pair = torch.stack([one.flatten(), other.flatten()]).double()
    assert abs(torch.corrcoef(pair)[0, 1]) < 5 / math.sqrt(one.numel())


def test_the_generator_is_splitmix64():
    assert scrambled(1234567, range(2)).tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.3, 0.5, 1.0])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    with masks(range(16)):
        factors = functional.dropout(torch.ones(16, 128, 384), rate)
    error = 5 * math.sqrt(rate * (1 - rate) / factors.numel())
    assert (factors == 0).double().mean().item() == pytest.approx(rate, abs=error)
    assert factors.max().item() == pytest.approx(1 / (1 - rate) if rate < 1 else 0, rel=1e-5)


@pytest.mark.parametrize("axis", ["site", "row", "head", "position", "feature"])
def test_masks_are_uncorrelated_and_have_a_binomial_spread_along_every_axis(axis):
    dropped = drops((8, 6, 40, 48), 0.3, calls=6)
    dropped = dropped.movedim(["site", "row", "head", "position", "feature"].index(axis), 0)
    for lag in (1, 2, 5):
        assert_uncorrelated(dropped[lag:], dropped[:-lag])
    assert dropped.double().sum(0).var() == pytest.approx(len(dropped) * 0.3 * 0.7, rel=0.06)


@pytest.mark.parametrize("other", [{"step": 2}, {"seed": 1}])
def test_masks_are_uncorrelated_between_steps_and_seeds(other):
    assert_uncorrelated(drops((16, 64, 256), 0.3), drops((16, 64, 256), 0.3, **other))


def test_tokens_seldom_share_a_window_of_the_table():
    windows = drops((32, 64, 128), 0.5, calls=2).flatten(0, 2)
    # By chance, 8 of the 8 million pairs share one of the million windows.
    assert len(windows) - len(windows.unique(dim=0)) < 25


@pytest.mark.parametrize("flattened", [False, True])
def test_a_rows_mask_ignores_the_other_rows_and_the_padding(flattened):
    def mask(places, *shape):
        ones = torch.ones(len(places), *shape)
        with masks(places):
            return functional.dropout(ones.flatten(0, 1) if flattened else ones).view(ones.shape)

    assert torch.equal(mask([4, 9, 2], 20, 8)[1, :7], mask([9], 7, 8)[0])
    assert torch.equal(mask([4, 9, 2], 3, 20, 20)[1, :, :7, :7], mask([9], 3, 7, 7)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_gradient_meets_the_same_mask(dtype, inplace):
    values = torch.ones(5, 3, 16, dtype=dtype, requires_grad=True)
    with masks(range(3)):
        result = functional.dropout((values * 1).transpose(0, 1), 0.3, inplace=inplace)
    result.mul_(2).sum().backward()
    assert result.dtype == dtype
    assert torch.equal(values.grad.transpose(0, 1), result)


@pytest.mark.parametrize("kind", ["causal", "boolean", "added", "grouped"])
def test_attention_is_torchs_own_with_dropout_on_its_weights(kind):
    torch.manual_seed(0)
    query, key = torch.randn(2, 4, 6, 6), torch.randn(2, 2 if kind == "grouped" else 4, 6, 6)
    identity = torch.eye(6).expand_as(key)
    settings = {
        "causal": {"is_causal": True},
        "boolean": {"attn_mask": torch.arange(6).expand(2, 1, 6, 6) < 4},
        "added": {"attn_mask": torch.randn(1, 4, 6, 6), "scale": 0.7},
        "grouped": {"enable_gqa": True},
    }[kind]
    weights = functional.scaled_dot_product_attention(query, key, identity, **settings)
    with masks([0, 1]):
        expected = functional.dropout(weights, 0.3)
    with masks([0, 1]):
        settings["dropout_p"] = 0.3
        result = functional.scaled_dot_product_attention(query, key, identity, **settings)
    torch.testing.assert_close(result, expected)


def test_other_threads_and_later_code_keep_torchs_dropout():
    stock, results = functional.dropout, []
    with masks(range(3)):
        thread = threading.Thread(target=lambda: results.append(functional.dropout(torch.ones(99))))
        thread.start()
        thread.join()
        with pytest.raises(RunError, match=r"shape \(99,\).*3 rows"):
            functional.dropout(torch.ones(99))
    assert set(results[0].tolist()) == {0, 2}
    assert functional.dropout is stock
