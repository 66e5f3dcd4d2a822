"""The promise: the layout doesn't change the model, which is the one plain PyTorch trains."""

import math
import os
from unittest import mock

import pytest
import torch
import transformers

import isotrain
from isotrain.config.registry import STRATEGIES
from isotrain.engine.step import Stepper
from isotrain.workloads.text.examples import TextExamples
from tests.support import reference
from tests.support.runs import Run, assert_same_run, before_the_job, largest_difference
from tests.support.tiny import make_rows, write_rows

TASKS = list(reference.AUTO_CLASSES)
PAIRWISE = [
    *[(task, workers, "ddp") for task in ("classification", "causal-lm") for workers in (2, 3)],
    ("classification", 3, "fsdp"),
    ("classification", 2, "zero1"),
    ("causal-lm", 2, "fsdp"),
    ("causal-lm", 3, "zero2"),
    ("causal-lm", 2, "zero3"),
    ("sft", 3, "zero3"),
    ("regression", 2, "zero2"),
    ("token-classification", 3, "zero1"),
]
LAYOUTS = [
    pytest.param(*layout, marks=[] if layout in PAIRWISE else [pytest.mark.full])
    for layout in ((t, w, s) for t in TASKS for w in (1, 2, 3) for s in STRATEGIES)
]


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    """Each task's run on one worker, with dropout on, and its options."""
    runs = {}

    def get(task):
        options = tiny.recipe(task, dropout=0.3) | {"max_steps": 20}
        options |= {"eval_data": tiny.data(task, 7, seed=1), "eval_steps": 7}
        if task not in runs:
            runs[task] = Run(tmp_path_factory.mktemp("alone"))
            isotrain.train(**options, output_dir=runs[task])
        return runs[task], options

    return get


@pytest.mark.parametrize(("task", "workers", "strategy"), LAYOUTS)
def test_twenty_steps_with_dropout_agree_on_every_layout(
    train, alone, monkeypatch, tmp_path, task, workers, strategy
):
    expected, options = alone(task)

    def note_who_works(worker):
        def noting(self, *step, real=Stepper.take):
            if any(planned.index is not None for planned in self.feed.plan(step[0])):
                (tmp_path / f"worked-{os.getpid()}").touch()
            return real(self, *step)

        return mock.patch.object(Stepper, "take", noting)

    before_the_job(monkeypatch, note_who_works)
    run = train(task, **options, workers=workers, strategy=strategy)
    assert_same_run(run, expected)
    assert len(run.steps) == 20
    assert len(list(tmp_path.glob("worked-*"))) == workers


def test_dropout_is_really_on_in_those_runs(train, alone):
    run, options = alone("causal-lm")
    without = train("causal-lm", **options | {"model": train.options("causal-lm")["model"]})
    assert abs(run.column("loss")[0] - without.column("loss")[0]) > 1e-3


def assert_matches_reference(train, task, **changes):
    options = train.options(task, max_steps=20, **changes)
    initial = train(task, **changes | {"max_steps": 1, "learning_rate": 0, "workers": 1})
    run = train(task, **options)
    model, losses, norms = reference.train(task, initial.model, options, steps=20)
    assert run.column("loss") == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-3)
    trained, _ = reference.load(task, run.model)
    assert largest_difference(initial.weights, run.weights) > 1e-3
    return largest_difference(trained.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("classification", {"workers": 1, "micro_batch_tokens": 4000, "min_micro_batches": 1}),
        ("classification", {"workers": 3, "warmup_steps": 2, "weight_decay": 0.1}),
        ("causal-lm", {"workers": 2, "micro_batch_tokens": 1}),
        ("causal-lm", {"workers": 3, "max_grad_norm": 0.01, "learning_rate": 1}),
        ("sft", {"workers": 2}),
        ("regression", {"workers": 2}),
        ("token-classification", {"workers": 3}),
    ],
)
def test_without_dropout_the_weights_are_those_of_a_plain_loop(train, task, changes):
    assert assert_matches_reference(train, task, **changes) <= 1e-5


def test_class_weights_are_normalised_by_the_steps_global_weight(train, tmp_path):
    rows = [r for n, r in enumerate(make_rows("classification", 90)) if n % 3 == 0 or n < 11]
    data = write_rows(tmp_path / "skewed.jsonl", rows)
    changes = {"train_data": data, "class_weights": "balanced", "workers": 2}
    assert assert_matches_reference(train, "classification", **changes) <= 1e-5


def test_adamw_follows_a_plain_loop(train):
    changes = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1, "workers": 2}
    assert assert_matches_reference(train, "sft", max_grad_norm=1, **changes) <= 1e-4


def test_control_averaging_each_workers_own_mean_is_caught(train, alone, monkeypatch):
    def mean_of_means(worker):

        take = Stepper.take

        def faulty(self, step, request):
            examples = self.feed.examples
            own = sum(examples.target_counts(each.draw.rows).sum() for each in self.feed.plan(step))
            with mock.patch.object(
                TextExamples, "target_counts", return_value=own * worker.world_size
            ):
                return take(self, step, request)

        return mock.patch.object(Stepper, "take", faulty)

    expected, options = alone("sft")
    before_the_job(monkeypatch, mean_of_means)
    assert_same_run(train("sft", **options, workers=1), expected)
    faulty = train("sft", **options, workers=2)
    with pytest.raises(AssertionError):
        assert_same_run(faulty, expected)
    assert largest_difference(faulty.weights, expected.weights) > 1e-3


def test_the_loss_is_the_sum_over_all_targets_however_uneven_the_rows(train, tmp_path):
    rows = [{"prompt": "w1", "completion": " ".join(["w2"] * (n - 1))} for n in (2, 3, 40, 50)]
    data = write_rows(tmp_path / "uneven.jsonl", rows)
    run = train("sft", train_data=data, eval_data=data, learning_rate=0, epochs=1, workers=3)
    model, tokenizer = reference.load("sft", run.model)
    batch = reference.collate(reference.examples("sft", rows, tokenizer, model.config))
    assert run.column("eval_tokens") == [95]
    assert run.column("loss") == [pytest.approx(model(**batch).loss.item(), abs=1e-5)]


def test_the_short_last_step_weighs_as_much_as_the_others(train, tmp_path):
    data = write_rows(tmp_path / "same.jsonl", [{"prompt": "w1", "completion": "w2 w3"}] * 10)
    options = {"global_batch_size": 4, "micro_batch_tokens": 1, "learning_rate": 0, "epochs": 1}
    run = train("sft", train_data=data, workers=3, **options)
    for name in ("loss", "grad_norm"):
        assert run.column(name) == pytest.approx([run.column(name)[0]] * 3, rel=1e-5)


def test_labels_are_shifted_once_and_counted_after_the_shift(train, tiny, tmp_path):
    model, tokenizer = reference.load("causal-lm", tiny.model("gpt2"))
    torch.nn.init.zeros_(model.lm_head.weight)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "zeroed")
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "w1 w2"}] * 4)
    options = {"train_data": data, "eval_data": data, "max_length": 3, "learning_rate": 0}
    run = train("causal-lm", model=tmp_path / "zeroed", epochs=1, workers=2, **options)
    assert run.column("eval_tokens") == [8]
    assert run.column("loss") == [pytest.approx(math.log(len(tokenizer)))]


def test_identical_rows_get_different_dropout_masks(train, tiny, tmp_path):
    def gradient_norms(copies):
        data = write_rows(tmp_path / "same.jsonl", [{"text": "w1 w2 w3 w4"}] * copies)
        options = {"max_length": 5, "learning_rate": 0, "epochs": 2, "micro_batch_tokens": 1}
        return train("causal-lm", 0.5, train_data=data, **options).column("grad_norm")

    once, twice = gradient_norms(1), gradient_norms(2)
    assert once[0] != pytest.approx(once[1], rel=1e-3)
    assert once[0] != pytest.approx(twice[0], rel=1e-3)


def test_the_schedule_advances_once_a_step(train):
    run = train("classification", max_steps=10, warmup_steps=2, learning_rate=0.08, workers=3)
    expected = [0, 0.04, 0.08, 0.07, 0.06, 0.05, 0.04, 0.03, 0.02, 0.01]
    assert run.column("learning_rate") == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"from_scratch": True}, {"lora_rank": 2}])
def test_new_weights_come_from_the_seed_alone(train, changes):
    def exported(**layout):
        return train("classification", max_steps=1, learning_rate=0, **changes, **layout)

    first = exported().model_bytes
    torch.manual_seed(123)
    assert exported(workers=2, strategy="zero3").model_bytes == first
    assert exported(workers=3, strategy="fsdp").model_bytes == first
    assert exported(seed=2**32).model_bytes != first


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_workers_without_rows_change_nothing_and_are_announced(train, tiny, capsys, strategy):
    options = {"train_data": tiny.data("classification", 5), "global_batch_size": 2, "epochs": 2}
    options |= {"eval_data": tiny.data("classification", 1), "dropout": 0.3}
    expected = train("classification", **options)
    assert "idle" not in capsys.readouterr().err
    assert_same_run(train("classification", workers=3, strategy=strategy, **options), expected)
    assert "1 of 3 workers will idle. Raise --global-batch-size to 3" in capsys.readouterr().err


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_tied_model_with_a_frozen_layer_is_exported_whole(train, tiny, strategy):
    options = {"model": tiny.model("llama"), "freeze": "layers.0", "max_steps": 3}
    options |= {"eval_data": tiny.data("causal-lm", 5), "workers": 2, "strategy": strategy}
    run = train("causal-lm", **options)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        run.model, output_loading_info=True
    )
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.vocab_size % 2 == 1
    original = reference.load("causal-lm", options["model"])[0].state_dict()
    for name, weight in model.state_dict().items():
        assert torch.equal(weight, original[name]) == ("layers.0" in name), name
    scored = isotrain.evaluate(run, options["eval_data"])
    assert scored["loss"] == pytest.approx(run.column("eval_loss")[-1], abs=1e-5)


@pytest.mark.parametrize(("workers", "strategy"), [(2, "ddp"), (2, "fsdp"), (3, "zero3")])
def test_bf16_keeps_fp32_weights_that_small_steps_still_move(train, tiny, workers, strategy):
    options = {"model": tiny.model("llama", 0.3, torch.bfloat16), "precision": "bf16"}
    options |= {"optimizer": "adamw", "learning_rate": 1e-6, "max_steps": 5}
    expected = train("sft", **options)
    run = train("sft", workers=workers, strategy=strategy, **options)
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    rounded = {name: weight.bfloat16().float() for name, weight in run.weights.items()}
    assert 2e-6 < largest_difference(run.weights, rounded) < 4e-6
    assert run.column("loss") == pytest.approx(expected.column("loss"), abs=1e-2)


def test_recomputing_activations_changes_nothing(train, alone):
    expected, options = alone("causal-lm")
    run = train("causal-lm", **options, gradient_checkpointing=True)
    assert run.model_bytes == expected.model_bytes


def test_a_step_sums_its_gradients_once_however_many_passes_it_has(train, monkeypatch, tmp_path):
    def count_reductions(worker):
        def counting(tensor, real=torch.distributed.all_reduce, **options):
            with (tmp_path / f"reductions-{worker.rank}").open("a") as file:
                file.write(f"{tensor.numel()}\n")
            return real(tensor, **options)

        return mock.patch("torch.distributed.all_reduce", counting)

    before_the_job(monkeypatch, count_reductions)
    run = train("causal-lm", max_steps=5, micro_batch_tokens=1, workers=2)
    summed = sum(map(int, (tmp_path / "reductions-1").read_text().split()))
    weights = sum(each.numel() for each in run.weights.values())
    assert summed / weights == pytest.approx(5, rel=0.1)


def test_training_in_this_process_leaves_its_generators_and_threads_alone(train):
    options = train.options("classification", max_steps=2)
    before = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        result = isotrain.train(**options)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]
    assert result.steps == 2
