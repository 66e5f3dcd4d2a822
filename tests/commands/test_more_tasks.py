"""The promise for embedding, seq2seq, masked-lm and a mixture of experts."""

import pytest
import transformers

import isotrain
from isotrain.config.registry import STRATEGIES
from tests.support import plain_loops
from tests.support.promise import assert_matches_a_plain_loop, assert_one_model_through_a_kill
from tests.support.runs import Run, assert_same_run, largest_difference

PLAIN = {
    "embedding": (transformers.AutoModel, lambda *given: plain_loops.embedding_loss(*given[:3])),
    "seq2seq": (
        transformers.AutoModelForSeq2SeqLM,
        lambda *given: plain_loops.seq2seq_loss(*given[:3]),
    ),
    "masked-lm": (
        transformers.AutoModelForMaskedLM,
        lambda *given: plain_loops.masked_lm_loss(*given[:3], lambda row: (0, given[3], row)),
    ),
    "experts": (
        transformers.AutoModelForCausalLM,
        lambda *given: plain_loops.experts_loss(*given[:3]),
    ),
}
IN_CI = {
    *((kind, 2, "fsdp") for kind in PLAIN),
    *((kind, 2, "zero3") for kind in ("embedding", "seq2seq", "experts")),
    ("embedding", 3, "zero2"),
    ("experts", 3, "zero1"),
    ("masked-lm", 2, "zero2"),
}
LAYOUTS = [
    pytest.param(*layout, marks=[] if layout in IN_CI else [pytest.mark.full])
    for layout in ((kind, n, s) for kind in PLAIN for n in (2, 3) for s in STRATEGIES)
]


def recipe(tiny, kind, dropout=0.0):
    task = "sft" if kind == "experts" else kind
    options = tiny.recipe(task, dropout)
    if dropout:
        options |= {"eval_data": tiny.data(task, 7, seed=1), "max_steps": 8}
    return options | ({"model": tiny.model("mixtral", dropout)} if kind == "experts" else {})


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    runs = {}

    def get(kind):
        if kind not in runs:
            runs[kind] = Run(tmp_path_factory.mktemp("alone"))
            isotrain.train(**recipe(tiny, kind, 0.3), output_dir=runs[kind])
        return runs[kind]

    return get


@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.parametrize("layout", [{"micro_batch_tokens": 4000}, {"workers": 2}, {"exact": True}])
def test_the_weights_are_those_of_a_plain_loop(tiny, tmp_path, pooled_workers, kind, layout):
    options = recipe(tiny, kind) | layout | {"output_dir": tmp_path / "run"}
    run = assert_matches_a_plain_loop(options, *PLAIN[kind])
    assert run.record["recipe"]["task"] == kind.replace("experts", "sft")
    assert bool(run.record["fixed_cut"]) == ("exact" in layout)


@pytest.mark.slow
@pytest.mark.parametrize("kind", PLAIN)
def test_one_two_and_three_workers_agree_through_a_kill(
    tiny, tmp_path, monkeypatch, pooled_workers, kind
):
    assert_one_model_through_a_kill(recipe(tiny, kind, 0.3), tmp_path, monkeypatch)


@pytest.mark.parametrize(("kind", "workers", "strategy"), LAYOUTS)
def test_every_strategy_gives_the_same_model_and_scores(
    train, tiny, alone, kind, workers, strategy
):
    run = train("sft", **recipe(tiny, kind, 0.3), workers=workers, strategy=strategy)
    assert_same_run(run, alone(kind))
    assert run.record["metrics"] == pytest.approx(alone(kind).record["metrics"], rel=1e-4)


@pytest.mark.parametrize("kind", PLAIN)
def test_the_cut_and_recomputing_change_nothing(train, tiny, alone, kind):
    changes = {"micro_batch_tokens": 4000, "gradient_checkpointing": True}
    assert_same_run(train("sft", **recipe(tiny, kind, 0.3) | changes), alone(kind))


@pytest.mark.parametrize("kind", PLAIN)
def test_lora_trains_only_adapters_and_is_exported_whole(train, tiny, kind):
    options = recipe(tiny, kind, 0.3) | {"lora_rank": 2, "max_steps": 4}
    run = train("sft", **options, workers=2, strategy="fsdp")
    assert all("lora_" in name for name, _ in run.state(4)[0])
    initial, trained = map(PLAIN[kind][0].from_pretrained, (options["model"], run.model))
    assert largest_difference(initial.state_dict(), trained.state_dict()) > 1e-4
    scores = isotrain.evaluate(run, options["eval_data"], micro_batch_tokens=50)
    assert scores["loss"] == pytest.approx(run.column("eval_loss")[-1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", PLAIN)
def test_an_exact_run_has_the_same_bits_on_any_layout(train, tiny, kind):
    options = recipe(tiny, kind, 0.3) | {"exact": True, "max_steps": 4}
    expected = train("sft", **options)
    for layout in ({"workers": 3}, {"workers": 2, "strategy": "fsdp"}):
        run = train("sft", **options, **layout)
        assert run.model_bytes == expected.model_bytes
        assert run.column("loss") == expected.column("loss")


@pytest.mark.parametrize("kind", ["embedding", "experts"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_a_worker_without_rows_joins_a_coupled_step(train, tiny, kind, strategy):
    options = recipe(tiny, kind, 0.3) | {"global_batch_size": 2, "max_steps": 4}
    assert_same_run(train("sft", **options, workers=3, strategy=strategy), train("sft", **options))


@pytest.mark.parametrize("kind", PLAIN)
def test_a_step_is_replayed_with_each_rows_loss(alone, kind):
    run = alone(kind)
    replayed, line = isotrain.replay(run, step=2), run.lines[1]
    assert replayed.matches
    by_row = sum(row.loss for row in replayed.rows)
    assert by_row + line.get("balance_loss", 0) == pytest.approx(line["loss"], abs=1e-5)
