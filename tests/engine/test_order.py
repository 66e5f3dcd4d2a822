import subprocess
import sys
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain.engine.order import RowOrder, permute


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 300), st.integers(1, 64), st.integers(0, 2**70), st.integers(0, 3))
def test_every_row_is_used_once_an_epoch(rows, batch, seed, epoch):
    order = RowOrder(rows, batch, seed)
    first = epoch * order.steps_per_epoch + 1
    steps = [order.rows_of(step) for step in range(first, first + order.steps_per_epoch)]
    assert sorted(np.concatenate(steps)) == list(range(rows))
    assert all(len(step) == batch for step in steps[:-1])
    assert order.epoch(first) == order.epoch(first + len(steps) - 1) == epoch


def test_epochs_and_seeds_differ_even_above_32_bits():
    orders = [RowOrder(50, 50, seed).rows_of(step) for seed in (0, 1, 2**32) for step in (1, 2)]
    assert len({tuple(order) for order in orders}) == 6


def test_every_order_of_a_few_rows_is_about_as_likely():
    seen = Counter(tuple(permute(np.arange(3), 3, key)) for key in range(600))
    assert len(seen) == 6
    assert min(seen.values()) > 65


def test_a_trillion_rows_need_no_memory():
    rows = RowOrder(10**12, 100, 0).rows_of(5 * 10**9)
    assert len(set(rows)) == 100
    assert 10**11 < rows.mean() < 9 * 10**11


def test_the_order_that_stored_runs_depend_on_never_changes():
    assert RowOrder(1000, 6, 0).rows_of(2).tolist() == [495, 114, 171, 330, 120, 695]


def test_the_planner_runs_without_torch():
    code = "import sys, isotrain.engine.plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
