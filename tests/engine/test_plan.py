import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain.engine.order import Draw
from isotrain.engine.plan import (
    Budget,
    Sharing,
    deal,
    make_micro_batches,
    pass_tokens,
    plan_step,
    split_pass,
)

seeded = settings(derandomize=True, deadline=None, max_examples=200)
row_lengths = st.lists(st.integers(1, 20) | st.integers(1, 600), min_size=1, max_size=80)
budgets = st.builds(Budget, st.integers(1, 2000), st.integers(1, 9))
PACKED = Sharing(free_cut=True, packed=True)


def plan(lengths, budget, workers, sharing):
    places = np.arange(len(lengths))
    return plan_step(Draw(places + 100, places % 3), np.array(lengths), budget, workers, sharing)


def pieces_of(lengths, budget):
    return make_micro_batches(np.arange(len(lengths)), np.array(lengths), budget)


@seeded
@given(row_lengths, budgets)
def test_every_row_is_in_one_micro_batch_that_keeps_to_the_budget(lengths, budget):
    pieces = pieces_of(lengths, budget)
    assert sorted(row for piece in pieces for row in piece.rows) == list(range(len(lengths)))
    assert [piece.index for piece in pieces] == list(range(len(pieces)))
    for piece in pieces:
        assert piece.padded_tokens == len(piece.rows) * max(lengths[row] for row in piece.rows)
        assert piece.padded_tokens <= budget.tokens or len(piece.rows) == 1


@seeded
@given(row_lengths, budgets)
def test_rows_are_sorted_and_the_count_is_a_multiple_of_the_minimum(lengths, budget):
    pieces = pieces_of(lengths, budget)
    assert [lengths[row] for piece in pieces for row in piece.rows] == sorted(lengths)[::-1]
    assert len(pieces) % budget.min_micro_batches == 0 or len(pieces) == len(lengths)


@seeded
@given(row_lengths, budgets, st.integers(1, 12), st.booleans())
def test_exact_workers_take_one_workers_micro_batches_in_turn(lengths, budget, workers, packed):
    sharing = Sharing(packed=packed, exact=True)
    [alone] = plan(lengths, budget, 1, sharing)
    assert sorted(place for each in alone for place in each.places) == list(range(len(lengths)))
    assert len(alone) % budget.min_micro_batches == 0 or len(alone) == len(lengths)
    for each in alone:
        tokens = pass_tokens(np.array(lengths)[each.places], packed=packed)
        assert tokens <= budget.tokens or len(each.places) == 1
    expected = [(index, each.places.tolist()) for index, each in enumerate(alone)]
    for rank, own in enumerate(plan(lengths, budget, workers, sharing)):
        assert [(each.index, each.places.tolist()) for each in own] == expected[rank::workers]


@pytest.mark.parametrize(
    ("tokens", "fewest", "count"), [(1023, None, 2), (1024, None, 4), (1023, 4, 4), (9000, None, 8)]
)
def test_a_small_exact_step_is_cut_in_two_unless_more_are_asked_for(tokens, fewest, count):
    lengths = [10] * (tokens // 10) + [tokens % 10 or 10]
    [passes] = plan(lengths, Budget(2048, fewest), 1, Sharing(packed=True, exact=True))
    assert len(passes) == count


@seeded
@given(row_lengths, budgets, st.integers(1, 12))
def test_workers_share_the_same_micro_batches_evenly(lengths, budget, workers):
    costs = [piece.padded_tokens for piece in pieces_of(lengths, budget)]
    shares = deal(costs, workers)
    assert sorted(index for share in shares for index in share) == list(range(len(costs)))
    assert sum(map(bool, shares)) == min(workers, len(costs))
    loads = [sum(costs[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs)


def test_rows_of_mixed_length_waste_little_on_padding():
    batches = np.random.default_rng(0).lognormal(4, 0.9, (200, 32)).clip(2, 256).astype(int)
    padded = sum(p.padded_tokens for batch in batches for p in pieces_of(batch, Budget(1024, 4)))
    assert padded / batches.sum() < 1.25
    assert batches.max(axis=1).sum() * 32 / batches.sum() > 3


def test_equal_rows_are_cut_into_equal_parts():
    assert [len(piece.rows) for piece in pieces_of([128] * 16, Budget(1024, 4))] == [4, 4, 4, 4]


@seeded
@given(row_lengths, budgets, st.integers(1, 9), st.builds(Sharing, *[st.booleans()] * 3))
def test_a_step_runs_each_row_once_in_passes_that_keep_to_the_budget(
    lengths, budget, workers, sharing
):
    shares = plan(lengths, budget, workers, sharing)
    real = [planned for share in shares for planned in share if planned.index is not None]
    drawn = [each for p in real for each in zip(p.places, p.draw.rows, p.draw.epochs, strict=True)]
    assert sorted(drawn) == [(place, 100 + place, place % 3) for place in range(len(lengths))]
    assert len({planned.index for planned in real}) == len(real)
    for planned in real:
        own = np.array(lengths)[planned.places]
        packed = sharing.packed and sharing.free_cut
        assert pass_tokens(own, packed=packed) <= budget.tokens or len(own) == 1
    if sharing.free_cut:
        busy = [any(planned.index is not None for planned in share) for share in shares]
        assert sum(busy) == min(workers, len(lengths))
    else:
        assert {planned.index: planned.places.tolist() for planned in real} == {
            piece.index: piece.rows.tolist() for piece in pieces_of(lengths, budget)
        }
    for share in filter(None, shares):
        assert [planned.last for planned in share] == [False] * (len(share) - 1) + [True]
    if sharing.lockstep:
        assert len(set(map(len, shares))) == 1
    else:
        assert len(real) == sum(map(len, shares))


@seeded
@given(row_lengths, st.integers(1, 9))
def test_a_share_that_fits_is_one_pass(lengths, workers):
    shares = plan(lengths, Budget(sum(lengths), 4), workers, PACKED)
    assert max(map(len, shares)) == 1


@seeded
@given(row_lengths, budgets, st.integers(1, 500), st.booleans())
def test_split_passes_hold_the_same_rows_under_the_lower_limit(lengths, budget, limit, packed):
    (whole,), lengths = plan(lengths, budget, 1, Sharing(True, packed)), np.array(lengths)
    parts = [part for each in whole for part in split_pass(each, lengths, limit, packed=packed)]
    assert [n for p in parts for n in p.places] == [n for p in whole for n in p.places]
    assert all((part.draw.rows == part.places + 100).all() for part in parts)
    assert len({part.index for part in parts}) == len(parts)
    assert [part.last for part in parts] == [False] * (len(parts) - 1) + [True]
    for own in (lengths[part.places] for part in parts):
        assert pass_tokens(own, packed=packed) <= limit or len(own) == 1


@pytest.mark.parametrize(("batch", "workers"), [(32, 8), (256, 64)])
def test_workers_get_equal_shares_of_the_tokens(batch, workers):
    steps = np.random.default_rng(0).integers(3, 257, (50, batch))
    busiest = [
        max(sum(lengths[p.places].sum() for p in share) for share in shares)
        for lengths in steps
        for shares in [plan(lengths, Budget(640), workers, PACKED)]
    ]
    assert steps.sum() / workers / sum(busiest) > 0.9
