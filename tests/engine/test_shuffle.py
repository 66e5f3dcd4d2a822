import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain.engine.feed import Feed
from isotrain.engine.order import Draw, RowOrder, Shuffle
from isotrain.engine.plan import Budget, Sharing, plan_step

SHARINGS = [
    Sharing(free_cut=True, packed=True),
    Sharing(free_cut=True),
    Sharing(exact=True, packed=True),
    Sharing(),
]


def epoch_of(order, epoch=0):
    return order.at(np.arange(order.rows), epoch)


def test_the_order_by_spans_never_changes():
    positions = np.array([0, 1, 2, 256, 500_000_000, 999_999_999])
    large = Shuffle(10**9, seed=0, span_rows=1024)
    assert large.at(positions, 0).tolist() == [
        *(351485589, 137947642, 741393687, 351485583, 832010706, 679667121)
    ]
    assert large.at(positions[:3], 1).tolist() == [865032885, 889215632, 493741093]
    whole = epoch_of(Shuffle(10007, seed=3, span_rows=7)).astype("<i8")
    assert hashlib.sha256(whole).hexdigest()[:16] == "07acc48dbabdf251"
    # Under a fixed cut, the lanes decide which rows share a micro-batch.
    assert large.lanes(np.array([0, 1, 2, 3, 255, 256])).tolist() == [
        *(0, 0.5, 0.25, 0.75, 255 / 256, 0)
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 6000), st.integers(1, 12), st.integers(0, 2**70), st.integers(0, 3))
def test_every_row_is_used_once_an_epoch(rows, span_rows, seed, epoch):
    assert sorted(epoch_of(Shuffle(rows, seed, span_rows), epoch).tolist()) == list(range(rows))


@pytest.mark.parametrize("span_rows", [None, 5])
@pytest.mark.parametrize("batch", [97, 512])
def test_steps_only_cut_the_order(span_rows, batch):
    order = RowOrder(3003, batch, seed=4, span_rows=span_rows)
    steps = range(order.steps_per_epoch + 1, 2 * order.steps_per_epoch + 1)
    rows = np.concatenate([order.rows_of(step) for step in steps])
    assert rows.tolist() == epoch_of(Shuffle(3003, 4, span_rows), 1).tolist()


def test_positions_go_round_one_window_of_spans_at_a_time():
    spans = epoch_of(Shuffle(16 * 1100 + 5, seed=0, span_rows=16)) // 16
    windows = np.split(spans, [4096, 8192, 12288])
    assert [len(set(window)) for window in windows] == [256, 256, 256, 333]
    assert all(len(set(spans[start : start + 256])) == 256 for start in range(0, 3840, 100))
    # A window is drawn from the whole corpus, and from other spans in the next epoch.
    assert np.histogram(windows[0][:256], bins=4, range=(0, 1100))[0].min() > 40
    later = epoch_of(Shuffle(16 * 1100 + 5, seed=0, span_rows=16), 1)[:256] // 16
    assert len(set(later) & set(windows[0])) < 90


def test_a_step_takes_different_places_of_its_spans():
    assert len(set(Shuffle(10**12, 0, 1024).at(np.arange(256), 0) % 1024)) > 200


@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize(("batch", "workers", "most"), [(64, 8, 1), (24, 3, 1.15), (100, 6, 1.4)])
def test_workers_keep_to_their_own_spans(sharing, batch, workers, most):
    order, lengths = RowOrder(10**7, batch, seed=0, span_rows=1024), np.full(batch, 1024)
    spans = [set() for _ in range(workers)]
    for step in range(1, 65):
        plans = plan_step(order.draw(step), lengths, Budget(4096, workers), workers, sharing)
        for own, passes in zip(spans, plans, strict=True):
            own.update(*(each.draw.rows // 1024 for each in passes))
    assert len(set.union(*spans)) == 256
    assert sum(map(len, spans)) <= most * 256


@pytest.mark.parametrize("sharing", SHARINGS)
def test_lanes_change_no_pass_in_size_and_no_fixed_cut_by_workers(sharing):
    generator = np.random.default_rng(0)
    rows, lengths = np.arange(100, 140), generator.choice([3, 8, 8, 8], 40)
    lanes, cuts = generator.random(40), []
    for workers in (1, 2, 3):
        plain, laned = (
            [each for own in plan_step(draw, lengths, Budget(40), workers, sharing) for each in own]
            for draw in (Draw(rows, rows), Draw(rows, rows, lanes))
        )
        assert [[*lengths[p.places]] for p in laned] == [[*lengths[p.places]] for p in plain]
        assert sorted(row for each in laned for row in each.draw.rows) == rows.tolist()
        assert all((each.draw.rows == rows[each.places]).all() for each in laned)
        cuts.append({each.index: each.places.tolist() for each in laned})
    assert sharing.free_cut or cuts[0] == cuts[1] == cuts[2]


class Announced:
    name = "train_data"

    def __init__(self):
        self.told = []

    def __len__(self):
        return 100

    def lengths(self, rows):
        return np.ones_like(rows)

    def fetch_ahead(self, rows):
        self.told += rows.tolist()

    def read(self, draw):
        return draw.rows.tolist()

    def collate(self, items, draw):
        return items


def feed_of(examples):
    return Feed(examples, RowOrder(100, 4, seed=0), 0, Budget(2), torch.device("cpu"))


def rows_in(feed, step):
    return [row for _, batch in feed.passes(step) for row in batch]


@pytest.mark.parametrize("evaluating", [False, True])
def test_the_feed_names_each_row_once_and_steps_before_it_is_read(evaluating):
    examples = Announced()
    feed = feed_of(Announced()).for_evaluation(examples, 4) if evaluating else feed_of(examples)
    read = rows_in(feed, 3)
    assert len(examples.told) == 17 * 4
    for step in range(4, 26):
        read += rows_in(feed, step)
    assert examples.told == read
    assert rows_in(feed, 1) == examples.told[len(read) :][:4]


def test_the_feed_plans_no_later_step_for_examples_that_fetch_nothing(monkeypatch):
    examples, planned = Announced(), []
    examples.fetch_ahead = None
    feed = feed_of(examples)
    monkeypatch.setattr(
        feed, "plan", lambda step, real=feed.plan: planned.append(step) or real(step)
    )
    assert len(rows_in(feed, 1)) == 4
    assert planned == [1]
