from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain.engine.mixture import LONGEST_CYCLE, MixedSource, Mixture, apportion
from isotrain.engine.order import Shuffle


def mixture(sizes, weights, batch_size, **more):
    pairs = enumerate(zip(sizes, weights, strict=True))
    sources = [MixedSource(f"s{n}", weight, Shuffle(size, seed=n)) for n, (size, weight) in pairs]
    return Mixture(sources, batch_size, **more)


@settings(max_examples=300, deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(1, 70))
def test_each_step_and_all_steps_so_far_are_within_a_row_of_the_share(weights, batch_size):
    drawn = apportion(weights, batch_size)
    counts, total = np.diff(drawn, axis=0), sum(weights)
    shares = batch_size * np.array(weights)  # In units of 1 / total, so that nothing is rounded.
    assert (counts.sum(1) == batch_size).all()
    assert (abs(counts * total - shares) < total).all()
    assert (abs(drawn * total - np.arange(len(drawn))[:, None] * shares) < total).all()
    assert (drawn[-1] * total == (len(drawn) - 1) * shares).all()


def test_weights_are_the_decimals_that_were_typed():
    assert np.diff(apportion([0.7, 0.2, 0.1], 10), axis=0).tolist() == [[7, 2, 1]]
    assert apportion([0.7, 0.3], 8).tolist() == apportion([70, 30], 8).tolist()


def test_weights_with_many_digits_are_kept_to_a_row_in_the_longest_cycle():
    weights = [123_456_789, 987_654_321, 5_555_557]
    drawn = apportion(weights, 12)
    assert len(drawn) == LONGEST_CYCLE + 1
    for weight, count in zip(weights, drawn[-1].tolist(), strict=True):
        assert abs(count - Fraction(weight, sum(weights)) * 12 * LONGEST_CYCLE) < 1


def test_each_source_is_used_up_before_it_is_repeated_in_another_order():
    stream = mixture([10, 3], [1, 2], 9)
    draws = [stream.draw(step) for step in range(1, 11)]
    rows, epochs = (
        np.concatenate([getattr(d, name) for d in draws]) for name in ("rows", "epochs")
    )
    first, second = rows[rows < 10].reshape(3, 10), rows[rows >= 10].reshape(20, 3)
    assert (np.sort(first) == np.arange(10)).all()
    assert (np.sort(second) == [10, 11, 12]).all()
    assert len({tuple(order) for order in first.tolist()}) == 3
    assert epochs[rows >= 10].tolist() == np.repeat(np.arange(20), 3).tolist()
    assert stream.by_source(draws[0].rows, np.full(9, 5)) == {"s0": 15, "s1": 30}


@pytest.mark.parametrize("step", [1, 7, 10**12])
def test_a_step_needs_no_earlier_step(step):
    stream = mixture([1000, 50, 7], [5, 1, 1], 4)
    assert len(stream.draw(step).rows) == 4
    assert stream.drawn(7 * step).tolist() == [20 * step, 4 * step, 4 * step]


def test_the_order_that_stored_runs_depend_on():
    stream = mixture([10, 5, 7], [0.5, 0.3, 0.2], 4)
    assert [stream.draw(step).rows.tolist() for step in (1, 2, 3, 1000)] == [
        [1, 8, 10, 19],
        [3, 5, 11, 20],
        [7, 9, 14, 18],
        [8, 3, 10, 21],
    ]
