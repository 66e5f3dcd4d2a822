import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain.engine.order import Draw
from isotrain.engine.plan import (
    Budget,
    Sharing,
    assign_to_workers,
    join,
    make_micro_batches,
    plan_step,
)

seeded = settings(derandomize=True, deadline=None, max_examples=200)
row_lengths = st.lists(st.integers(1, 20) | st.integers(1, 600), min_size=1, max_size=80)
budgets = st.builds(Budget, st.integers(1, 2000), st.integers(1, 9))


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
@given(row_lengths, budgets, st.integers(1, 12))
def test_workers_share_the_same_micro_batches_evenly(lengths, budget, workers):
    pieces = pieces_of(lengths, budget)
    shares = assign_to_workers(pieces, workers)
    assert sorted(piece.index for share in shares for piece in share) == list(range(len(pieces)))
    assert sum(map(bool, shares)) == min(workers, len(pieces))
    loads = [sum(piece.padded_tokens for piece in share) for share in shares]
    assert max(loads) - min(loads) <= max(piece.padded_tokens for piece in pieces)


@seeded
@given(row_lengths, budgets)
def test_joined_passes_hold_each_micro_batch_once_and_keep_to_the_budget(lengths, budget):
    pieces = pieces_of(lengths, budget)
    passes = join(pieces, budget.tokens)
    assert sorted(piece.index for members in passes for piece in members) == list(
        range(len(pieces))
    )
    for members in passes:
        tokens = sum(lengths[row] for piece in members for row in piece.rows)
        assert tokens <= budget.tokens or len(members) == 1
    assert len(passes) == 1 or sum(lengths) > budget.tokens


def test_rows_of_mixed_length_waste_little_on_padding():
    batches = np.random.default_rng(0).lognormal(4, 0.9, (200, 32)).clip(2, 256).astype(int)
    padded = sum(p.padded_tokens for batch in batches for p in pieces_of(batch, Budget(1024, 4)))
    assert padded / batches.sum() < 1.25
    assert batches.max(axis=1).sum() * 32 / batches.sum() > 3


def test_equal_rows_are_cut_into_equal_parts():
    assert [len(piece.rows) for piece in pieces_of([128] * 16, Budget(1024, 4))] == [4, 4, 4, 4]


@seeded
@given(row_lengths, budgets, st.integers(1, 9), st.builds(Sharing, *[st.booleans()] * 3))
def test_a_step_runs_each_row_once_in_the_same_micro_batch_on_any_workers(
    lengths, budget, workers, sharing
):
    positions = np.arange(len(lengths))
    shares = plan_step(
        Draw(positions + 100, positions % 3), np.array(lengths), budget, workers, sharing
    )
    real = [planned for share in shares for planned in share if planned.index is not None]
    drawn = [
        pair
        for planned in real
        for pair in zip(planned.draw.rows, planned.draw.epochs, strict=True)
    ]
    assert sorted(drawn) == [(100 + position, position % 3) for position in positions]
    assert {m.index: m.rows.tolist() for planned in real for m in planned.micro_batches} == {
        m.index: m.rows.tolist() for m in pieces_of(lengths, budget)
    }
    for share in filter(None, shares):
        assert [planned.last for planned in share] == [False] * (len(share) - 1) + [True]
    if sharing.lockstep:
        assert len(set(map(len, shares))) == 1
    else:
        assert len(real) == sum(map(len, shares))
