import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotrain.errors import InputError
from isotrain.runs.record import SourceUse
from isotrain.workloads.ordering import TrainingSource, arrange

LENGTHS = st.lists(st.integers(1, 50), min_size=1, max_size=30).map(np.array)


@settings(deadline=None)
@given(st.lists(LENGTHS, min_size=1, max_size=3), st.integers(1, 9), st.integers(1, 3000))
def test_a_budget_ends_at_the_step_that_counting_every_row_gives(lengths, batch_size, budget):
    sources = [
        TrainingSource(
            SourceUse(name=f"{n}", content=f"{n}", rows=len(its), weight=n + 1), its.take
        )
        for n, its in enumerate(lengths)
    ]
    order = arrange([s.use for s in sources], batch_size, seed=3, mixed=len(sources) > 1)
    step = seen = 0
    while seen < budget:
        step += 1
        seen += np.concatenate(lengths)[order.stream.draw(step).rows].sum()
    assert order.step_reaching(budget, 0, sources) == step


def test_a_budget_in_a_large_corpus_visits_none_of_its_blocks():
    def lengths(rows):
        assert len(rows) == 1
        return np.array([2048])

    use = SourceUse(name="web", content="web", rows=10**9, span_rows=512)
    order = arrange([use], 1000, seed=0, mixed=False)
    assert order.step_reaching(10**12, 0, [TrainingSource(use, lengths)]) == 488_282


@pytest.mark.parametrize("task", ["classification", "sft"])
def test_a_run_stops_at_the_step_that_reaches_its_budget(train, task):
    run = train(task, max_tokens="1.2k", warmup_steps=None, warmup_ratio=0.25)
    assert run.column("tokens_seen")[-2] < 1200 <= run.column("tokens_seen")[-1]
    rates = run.column("learning_rate")
    assert rates.index(0.05) == np.ceil(len(rates) / 4)
    assert train(task, max_tokens=1200, max_steps=2).steps == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmup_ratio": 0.1}, "--warmup-steps or --warmup-ratio, not both"),
        ({"decay_steps": 2}, "add --lr-scheduler wsd"),
        ({"lr_scheduler": "wsd", "decay_steps": 5, "max_steps": 4}, "4 steps, which is too few"),
        ({"lr_scheduler": "constant", "min_learning_rate": 1e-5}, "has no floor"),
        ({"min_learning_rate": 1}, "above the peak rate of 0.05"),
        ({"adam_betas": "0.9,0.95"}, "--adam-betas is for --optimizer adamw"),
        ({"adam_betas": "0.9,1"}, "--adam-betas can't be '1'"),
        ({"adam_betas": "0.9"}, "give two numbers, such as 0.9,0.95"),
        ({"max_tokens": "1,000"}, "--max-tokens can't be '1,000'"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(train, options, message):
    with pytest.raises(InputError, match=message):
        train("causal-lm", **options)
