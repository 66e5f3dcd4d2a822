"""The cut of a step into passes doesn't change the model. Where it would, the cut stays fixed."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import isotrain
from isotrain.checks.compare import compare
from isotrain.errors import InputError, RunError
from isotrain.models.fast import pack
from isotrain.models.fast.families import FAMILIES
from isotrain.runs.storage import Folder
from isotrain.strategies.objective import Objective
from isotrain.workers.in_process import InProcessLauncher
from isotrain.workloads.text import examining
from tests.support import families
from tests.support.runs import assert_same_run, before_the_job, largest_difference, rewind
from tests.support.tiny import text_tokenizer, word_tokenizer

PLAIN_DECODERS = ["opt", "gpt_neox", "bloom", "mixtral"]
PLAIN = ["mpnet", "electra", "albert", "bart", "t5", *PLAIN_DECODERS]
FIXED = "micro-batch sizes are part of the recipe"


@pytest.fixture
def recipe(tmp_path):
    """The options that train a tiny model of a family, with dropout at 0.3."""

    def options(family, **changes):
        decodes = family in families.DECODERS + PLAIN_DECODERS
        tokenizer = text_tokenizer() if decodes else word_tokenizer()
        settings = {"max_position_embeddings": 64, "initializer_range": 0.1}
        if not decodes:
            settings |= {"pad_token_id": 0, "eos_token_id": 3, "num_labels": 3}
        head = "CausalLM" if decodes else "SequenceClassification"
        model = families.build(family, head, 0.3, **settings | changes)
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / family)
        kind = "sft" if decodes else "classification"
        return {"kind": kind, "model": tmp_path / family, "max_steps": 4, "learning_rate": 0.01}

    return options


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", pytest.param("zero3", marks=pytest.mark.full)])
@pytest.mark.parametrize("family", [*FAMILIES, *PLAIN])
def test_the_size_of_passes_the_workers_and_the_strategy_change_nothing(
    train, recipe, capsys, family, strategy
):
    options = recipe(family)
    whole = train(**options, micro_batch_tokens=None)
    layout = {"workers": 2, "strategy": strategy, "micro_batch_tokens": 30}
    recomputes = strategy != "ddp" and family not in ("albert", "mpnet")
    assert_same_run(train(**options | layout, gradient_checkpointing=recomputes), whole)
    assert whole.record["fixed_cut"] is None
    assert "fast path is off" not in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_loras_dropout_belongs_to_rows_too(train, recipe, family):
    options = recipe(family) | {"lora_rank": 2, "learning_rate": 0.5}
    whole = train(**options, lora_dropout=0.3, micro_batch_tokens=None)
    assert_same_run(train(**options, lora_dropout=0.3, micro_batch_tokens=1, workers=2), whole)
    assert largest_difference(train(**options).weights, whole.weights) > 1e-3


def test_by_default_a_step_that_fits_is_one_pass(train):
    batches = []

    def forward(self, batch, info, real=Objective.forward):
        batches.append(batch)
        return real(self, batch, info)

    with mock.patch.object(Objective, "forward", forward):
        run = train("classification", 0.3, max_steps=3, micro_batch_tokens=None)
    assert [len(batch["input_ids"]) for batch in batches if batch] == [7] * 3
    assert run.record["recipe"]["micro_batch_tokens"] is None
    assert run.record["layouts"][0]["micro_batch_tokens"] >= 64


def test_a_run_resumes_with_other_passes_as_if_nothing_had_changed(train, capsys):
    options = {"dropout": 0.3, "max_steps": 6, "save_steps": 3}
    whole, run = train("classification", **options), rewind(train("classification", **options), 3)
    layout = {"micro_batch_tokens": 20, "min_micro_batches": 2, "output_dir": run.folder}
    assert_same_run(train("classification", **options | layout), whole)
    assert "masks" not in capsys.readouterr().err
    assert not compare(Folder.at(run.folder), Folder.at(whole.folder)).settings


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("xlnet", {}, "depends on the other rows"),
        ("deberta-v2", {"relative_attention": True, "pooler_hidden_size": 24}, "other rows"),
        ("fnet", {}, "depends on the other rows"),
        ("mixtral", {"router_jitter_noise": 0.001}, "draws random numbers"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "longest row"),
    ],
)
def test_a_model_whose_rows_interact_keeps_a_fixed_cut_and_says_so(
    train, recipe, capsys, family, changes, reason
):
    options = recipe(family, **changes) | {"save_steps": 2}
    alone = train(**options)
    assert reason in alone.record["fixed_cut"]
    assert f"{FIXED}, because {alone.record['fixed_cut']}" in capsys.readouterr().err
    run = train(**options, workers=2)
    assert_same_run(run, alone)
    train(**options, output_dir=rewind(run, 2).folder, micro_batch_tokens=20)
    assert "was 64, now 20. The rows are the same, but dropout" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_coarse_rounding_doesnt_hide_that_rows_interact(train, recipe, monkeypatch, precision):
    options = recipe("nystromformer", num_landmarks=64, segment_means_seq_len=64)
    monkeypatch.setattr(examining, "_FAINT_INTERACTIONS", ())
    assert "other rows" in train(**options, precision=precision).record["fixed_cut"]
    assert train(**recipe("mixtral"), precision=precision).record["fixed_cut"] is None


@pytest.mark.parametrize(
    ("family", "changes", "fixed"),
    [
        ("opt", {}, False),
        ("mixtral", {}, False),
        ("deberta-v2", {"pooler_hidden_size": 24}, False),
        ("deberta-v2", {"relative_attention": True, "pooler_hidden_size": 24}, True),
        ("mixtral", {"router_jitter_noise": 0.001}, True),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, True),
        ("convbert", {"embedding_size": 24}, True),
        ("fnet", {}, True),
        ("xlnet", {}, True),
        ("yoso", {}, True),
    ],
)
def test_a_plan_expects_the_cut_that_the_run_finds(train, recipe, family, changes, fixed):
    options = recipe(family, **changes) | {"max_steps": 1}
    notes = isotrain.plan(**train.options(**options)).notes
    assert any("has a fixed cut" in note for note in notes) == fixed
    assert bool(train(**options).record["fixed_cut"]) == fixed


def test_a_model_that_pads_its_rows_to_a_multiple_meets_the_same_masks(train, recipe):
    options = recipe("longformer", attention_window=16)
    whole = train(**options, micro_batch_tokens=None)
    assert whole.record["fixed_cut"] is None
    assert_same_run(train(**options, micro_batch_tokens=1), whole)


def test_a_resumed_run_says_if_its_cut_is_no_longer_fixed(train, recipe, monkeypatch, capsys):
    options = recipe("opt") | {"save_steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr(examining, "_FAINT_INTERACTIONS", ("opt",))
        run = train(**options)
    train(**options, output_dir=rewind(run, 2).folder)
    assert "dropout draws other masks from here on" in capsys.readouterr().err


def test_layers_are_dropped_for_a_whole_step(train, recipe):
    options = recipe("opt", layerdrop=0.5)
    assert_same_run(train(**options, workers=2, micro_batch_tokens=1), train(**options))


def test_an_exact_run_has_a_fixed_cut_and_the_same_masks(train, capsys):
    exact = train("classification", 0.3, max_steps=4, exact=True, micro_batch_tokens=None)
    assert f"{FIXED}, because --exact" in capsys.readouterr().err
    assert exact.record["recipe"]["micro_batch_tokens"] == 2048
    assert_same_run(exact, train("classification", 0.3, max_steps=4))


@pytest.mark.parametrize("fault", ["wrong", "raises"])
@pytest.mark.parametrize(
    ("task", "layout"),
    [("classification", {}), ("causal-lm", {}), ("causal-lm", {"workers": 2, "strategy": "fsdp"})],
)
def test_a_fast_path_that_differs_gives_way_to_the_stock_model(
    train, monkeypatch, capsys, task, layout, fault
):
    def faulty(self, parts, real=pack.Pack.join):
        if fault == "raises":
            raise RuntimeError("no kernel for this device")
        return real(self, parts).roll(1, 0)

    expected = train(task, 0.3, max_steps=4)
    before_the_job(monkeypatch, lambda _: mock.patch.object(pack.Pack, "join", faulty))
    assert_same_run(train(task, 0.3, max_steps=4, **layout), expected)
    cause = "RuntimeError: no kernel" if fault == "raises" else "it gave other results"
    assert f"The fast path is off for this run, because {cause}" in capsys.readouterr().err


def with_memory_for(tokens, when, from_pass=1):
    """For `before_the_job`: on the last worker, a larger pass asks for more memory than exists."""

    @contextmanager
    def change(worker):
        passes = []

        def exhaust(*_):
            torch.empty(2**60, dtype=torch.uint8)

        def forward(self, batch, info, real=Objective.forward):
            passes.append(batch)
            strained = worker.rank == worker.world_size - 1 and len(passes) >= from_pass
            if not (strained and batch and batch.get("passages", batch)["lengths"].sum() > tokens):
                return real(self, batch, info)
            if when == "forward":
                exhaust()

            def exhaust_in_backward(_module, _inputs, output):
                if output.requires_grad:
                    output.register_hook(exhaust)

            # By the time that this is reached, the later layers have their gradients.
            with self.model.get_input_embeddings().register_forward_hook(exhaust_in_backward):
                return real(self, batch, info)

        with mock.patch.object(Objective, "forward", forward):
            yield

    return change


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_pass_that_runs_out_of_memory_is_split(train, monkeypatch, capsys, workers, when):
    options = {"dropout": 0.3, "max_steps": 6, "global_batch_size": 14}
    expected = train("classification", **options)
    before_the_job(monkeypatch, with_memory_for(30, when))
    assert_same_run(train("classification", **options, workers=workers), expected)
    assert f"Worker {workers - 1} ran out of memory in a pass of" in capsys.readouterr().err


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_coupled_step_is_split_before_or_after_its_exchange(train, monkeypatch, capsys, when):
    options = {"dropout": 0.3, "max_steps": 4, "global_batch_size": 14}
    expected = train("embedding", **options)
    before_the_job(monkeypatch, with_memory_for(30, when))
    assert_same_run(train("embedding", **options, workers=2), expected)
    assert "Worker 1 ran out of memory in a pass of" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "strategy"), [(1, "fsdp"), (2, "fsdp"), (2, "zero2")])
def test_a_sharded_run_restarts_from_its_checkpoint_with_smaller_passes(
    train, monkeypatch, capsys, workers, strategy
):
    options = {"dropout": 0.3, "max_steps": 8, "global_batch_size": 14, "save_steps": 1}
    expected = train("classification", **options)
    before_the_job(monkeypatch, with_memory_for(32, "backward", from_pass=12 // workers))
    run = train("classification", **options, workers=workers, strategy=strategy)
    assert_same_run(run, expected)
    first, *_, last = run.record["layouts"]
    assert last["micro_batch_tokens"] <= 32 < first["micro_batch_tokens"]
    assert last["first_step"] > 1
    assert "Restarting from the last checkpoint. Worker" in capsys.readouterr().err


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_evaluation_that_runs_out_of_memory_goes_on_too(train, tiny, monkeypatch, strategy):
    options = {"max_steps": 2, "global_batch_size": 2, "micro_batch_tokens": 200}
    options |= {"dropout": 0.3, "eval_data": tiny.data("classification", 30, seed=1)}
    expected = train("classification", **options)
    before_the_job(monkeypatch, with_memory_for(40, "forward"))
    run = train("classification", **options, strategy=strategy)
    assert_same_run(run, expected)
    assert run.result.metrics["eval_loss"] == pytest.approx(expected.result.metrics["eval_loss"])


def test_where_workers_cant_be_restarted_the_error_names_a_smaller_size(train, monkeypatch):
    monkeypatch.setattr(InProcessLauncher, "starts_workers", False)
    before_the_job(monkeypatch, with_memory_for(32, "forward"))
    with pytest.raises(RunError, match=r"in a pass of \d+ tokens.*--micro-batch-tokens [123]\d\.$"):
        train("classification", strategy="fsdp")


@pytest.mark.parametrize(("tokens", "changes"), [(5, {}), (30, {"exact": True})])
def test_a_pass_that_cant_be_split_ends_the_run_with_advice(train, monkeypatch, tokens, changes):
    before_the_job(monkeypatch, with_memory_for(tokens, "forward"))
    with pytest.raises(RunError, match=r"ran out of memory.*--gradient-checkpointing"):
        train("classification", **changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"workers": 2, "strategy": "fsdp", "gradient_checkpointing": True}),
        pytest.param("llama", {"workers": 2, "strategy": "zero3"}, marks=pytest.mark.full),
        pytest.param("bert", {}, marks=pytest.mark.full),
        pytest.param("opt", {}, marks=pytest.mark.full),
    ],
)
def test_compiling_changes_nothing(train, recipe, monkeypatch, tmp_path, family, layout):
    @contextmanager
    def note_graphs(worker):
        from torch._dynamo import config, reset
        from torch._dynamo.utils import counters

        reset()
        counters.clear()
        # Otherwise torch would quietly stop compiling code that it must compile for each layer.
        with config.patch(fail_on_recompile_limit_hit=True):
            yield
        (tmp_path / f"graphs-{worker.rank}").write_text(str(counters["stats"]["unique_graphs"]))

    options = recipe(family, num_hidden_layers=12)
    expected = train(**options)
    before_the_job(monkeypatch, note_graphs)
    assert_same_run(train(**options | layout, compile=True), expected)
    assert int((tmp_path / "graphs-0").read_text()) > 0


def test_compiling_is_refused_with_exact(train):
    with pytest.raises(InputError, match="--exact can't be used with --compile"):
        train("classification", exact=True, compile=True)


def test_tf32_is_allowed_only_while_the_run_lasts(train):
    allowed = []

    def forward(self, *inputs, real=Objective.forward):
        allowed.append(torch.backends.cuda.matmul.allow_tf32)
        return real(self, *inputs)

    with mock.patch.object(Objective, "forward", forward):
        run = train("classification", max_steps=2, precision="tf32")
    assert set(allowed) == {True}
    assert not torch.backends.cuda.matmul.allow_tf32
    assert run.model_bytes == train("classification", max_steps=2).model_bytes
