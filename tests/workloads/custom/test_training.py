"""A user's own model against plain PyTorch, on every layout and across a resume."""

import copy
import functools
import json
import multiprocessing
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from isotrain.engine.feed import read_batch
from isotrain.engine.order import Draw
from isotrain.engine.prefetch import BatchReader
from isotrain.errors import RunError
from isotrain.workloads.custom.dataset import DatasetExamples
from tests.support.runs import assert_same_run, largest_difference, rewind
from tests.workloads.custom import cases

STRATEGIES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
MOSTLY_FULL = ["ddp", "fsdp", *(pytest.param(s, marks=pytest.mark.full) for s in STRATEGIES[2:])]
LAYOUTS = [
    pytest.param(w, s, marks=[] if w == 2 or (w, s) == (1, "ddp") else pytest.mark.full)
    for w in (1, 2, 3)
    for s in STRATEGIES
]


def assert_matches(run, model, log):
    for name in log[0]:
        assert run.column(name) == pytest.approx([line[name] for line in log], rel=1e-4, abs=1e-5)
    assert largest_difference(run.weights, model.state_dict()) <= 1e-5


@pytest.mark.parametrize(("workers", "strategy"), LAYOUTS)
def test_every_layout_matches_plain_pytorch(train, workers, strategy):
    held_out = cases.sequences(7)
    run = train(workers=workers, strategy=strategy, eval_data=held_out, min_micro_batches=3)
    model = cases.fixed_tagger()
    assert_matches(run, model, cases.reference(model, cases.sequences(13)))
    total, count, terms = cases.tagging_loss(model, cases.pad(held_out))
    assert run.result.metrics["eval_loss"] == pytest.approx((total / count).item(), abs=1e-5)
    assert run.result.metrics["eval_accuracy"] == pytest.approx(float(terms["accuracy"] / count))
    cases.Tagger().load_state_dict(run.weights)


def rmsprop_in_two_groups(model):
    blocks = [p for p in model.blocks.parameters() if p.requires_grad]
    others = [*model.embedding.parameters(), model.head.bias, *model.unused.parameters()]
    groups = [{"params": blocks, "lr": 0.002}, {"params": others, "weight_decay": 0.1}]
    return torch.optim.RMSprop(groups, lr=0.01, momentum=0.5, eps=1e-3)


@pytest.mark.parametrize("strategy", MOSTLY_FULL)
def test_an_own_optimiser_with_clipping_resumes_on_another_layout(train, strategy):
    recipe = {"optimizer": rmsprop_in_two_groups, "learning_rate": None, "max_grad_norm": 0.2}
    recipe |= {"save_steps": 2, "keep_checkpoints": 9}
    run = rewind(train(workers=2, strategy=strategy, **recipe), 2)
    rewind(train(output_dir=run.folder, **recipe), 4)
    train(output_dir=run.folder, workers=2, strategy=strategy, **recipe)
    assert [layout["first_step"] for layout in run.record["layouts"]] == [1, 3, 5]
    model = cases.fixed_tagger()
    log = cases.reference(model, cases.sequences(13), optimizer=rmsprop_in_two_groups, clip=0.2)
    assert min(line["grad_norm"] for line in log) > 0.2
    assert_matches(run, model, log)


@pytest.mark.parametrize(
    "kind",
    [
        functools.partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
        functools.partial(torch.optim.Adam, lr=0.01, amsgrad=True, eps=1e-3),
    ],
    ids=lambda kind: kind.func.__name__,
)
def test_an_optimisers_class_is_given_the_parameters(train, kind):
    recipe = {"optimizer": kind, "learning_rate": None, "save_steps": 3}
    run = train(output_dir=rewind(train(**recipe), 3).folder, **recipe)
    model = cases.fixed_tagger()
    log = cases.reference(model, cases.sequences(13), optimizer=lambda m: kind(m.parameters()))
    assert_matches(run, model, log)


def test_rows_of_known_length_are_batched_by_tokens(train):
    def loss(model, batch):
        assert batch.numel() <= 40
        return cases.tagging_loss(model, batch)

    run = train(loss=loss, row_length=len, micro_batch_tokens=40, min_micro_batches=1)
    model = cases.fixed_tagger()
    assert_matches(run, model, cases.reference(model, cases.sequences(13)))
    assert sum(run.column("tokens")) == 2 * sum(map(len, cases.sequences(13)))


def test_a_micro_batch_or_a_whole_step_may_have_no_targets(train):
    rows = [torch.tensor([-1, -1])] * 12 + [torch.tensor([1, 2, 3])]
    run = train(train_data=rows, epochs=1, workers=2)
    model = cases.fixed_tagger()
    total, count, _ = cases.tagging_loss(model, rows[-1][None])
    (total / count).backward()
    cases.sgd(model).step()
    assert sorted(run.column("loss")) == pytest.approx([0, 0, total.item() / 3])
    assert largest_difference(run.weights, model.state_dict()) <= 1e-5


def test_a_model_that_exists_already_is_the_start_and_is_left_alone(train):
    model = cases.fixed_tagger()
    before = copy.deepcopy(model.state_dict())
    run = train(model=lambda: model)
    assert largest_difference(model.state_dict(), before) == 0
    assert run.model_bytes == train().model_bytes


def test_a_data_frame_is_read_as_rows(train):
    frame = pd.DataFrame({"token": [row % 7 for row in range(13)]})
    run = train(
        train_data=frame,
        collate=None,
        loss=lambda model, batch: cases.tagging_loss(model, batch["token"]),
        workers=2,
    )
    model = cases.fixed_tagger()
    assert_matches(run, model, cases.reference(model, [*torch.arange(13)[:, None] % 7]))


def test_metrics_see_each_row_once_and_choose_the_exported_step(train):
    def loss(model, batch):
        total, count, _ = cases.tagging_loss(model, batch)
        return total, count, {"lengths": (batch >= 0).sum(1), "losses": total.expand(1)}

    def metrics(terms):
        return {"tokens": terms["lengths"].sum(), "total": terms["losses"].sum()}

    run = train(
        loss=loss,
        eval_data=cases.sequences(7),
        metrics=metrics,
        eval_steps=1,
        best_metric="total",
        higher_is_better=True,
        workers=2,
    )
    totals = run.column("eval_total")
    assert run.column("eval_tokens") == [104] * 6
    assert totals == pytest.approx([104 * loss for loss in run.column("eval_loss")])
    assert run.result.exported_step == 1 + totals.index(max(totals)) < 6


def test_draws_differ_between_rows_and_epochs_and_agree_between_layouts(train, tmp_path):
    def draws(workers, loaders, **changes):
        folder = tmp_path / f"draws-{workers}-{loaders}"
        folder.mkdir()
        train(
            model=lambda: nn.Linear(3, 1),
            train_data=cases.Draws(),
            collate=None,
            loss=cases.recording_loss(folder),
            learning_rate=0.01,
            workers=workers,
            dataloader_workers=loaders,
            **changes,
        )
        ranks = [file.read_text().splitlines() for file in folder.iterdir()]
        assert len(ranks) == workers
        return [tuple(json.loads(line)) for lines in ranks for line in lines]

    alone = draws(1, 0)
    rows, *generators = zip(*alone, strict=True)
    assert sorted(rows[:9]) == sorted(rows[9:]) == [*range(9)]
    assert rows[:9] != rows[9:]
    assert len({draw for generator in generators for draw in generator}) == 3 * 18
    assert draws(1, 2) == alone
    assert not multiprocessing.active_children()
    assert sorted(draws(2, 2, micro_batch_size=1)) == sorted(alone)
    # This strategy reads some rows again, to keep its workers in step.
    assert set(draws(2, 1, strategy="fsdp", min_micro_batches=3)) == set(alone)


RANDOM = {"model": lambda: cases.Tagger(dropout=0.5), "train_data": cases.Masked(13)}


@pytest.mark.parametrize("strategy", MOSTLY_FULL)
def test_new_weights_dropout_and_augmentation_agree_between_layouts(train, strategy):
    recipe = RANDOM | {"eval_data": cases.Masked(7)}
    run = train(workers=2, strategy=strategy, dataloader_workers=1, **recipe)
    assert_same_run(run, train(**recipe))


def loss_with_a_term_for_some_rows(model, batch):
    total, count, terms = cases.tagging_loss(model, batch)
    if rows := int(((batch >= 0).sum(1) == 17).sum()):
        total = total + rows * model.unused.weight.square().sum()
    return total, count, terms


def test_an_exact_run_forgets_a_gradient_that_a_worker_has_in_some_steps_only(train):
    loss, model = loss_with_a_term_for_some_rows, cases.fixed_tagger()
    run = train(exact=True, workers=2, loss=loss)
    assert_matches(run, model, cases.reference(model, cases.sequences(13), loss=loss))


def test_an_exact_run_gives_the_same_bytes_on_two_workers(train):
    alone = train(exact=True, **RANDOM)
    assert train(exact=True, workers=2, **RANDOM).model_bytes == alone.model_bytes
    assert_same_run(alone, train(**RANDOM))


@pytest.mark.parametrize("optimizer", ["adamw", torch.optim.AdamW])
def test_an_exact_run_on_two_threads_gives_the_same_bytes_under_fsdp(train, optimizer):
    def model():
        tagger = cases.Tagger(0.5)
        # Large enough for torch to split its kernels between the threads.
        tagger.blocks[1] = nn.Sequential(nn.Linear(5, 40_003), nn.Linear(40_003, 5))
        return tagger

    options = {"model": model, "exact": True, "optimizer": optimizer, "learning_rate": None}
    options |= {"max_grad_norm": 0.1, "threads_per_worker": 2, "max_steps": 3}
    sharded = train(**options, workers=3, strategy="fsdp")
    assert sharded.column("state_hash") == train(**options).column("state_hash")


def test_tensorboard_gets_the_users_own_terms(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(report_to="tensorboard")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    logged = [event.value for event in events.Scalars("train/accuracy")]
    assert logged == pytest.approx(run.column("accuracy"))


def test_a_lambda_reaches_a_loader_process_that_is_spawned_and_not_forked():
    rows = DatasetExamples(cases.Draws(), "train_data", 0, lambda rows: torch.stack(rows))
    read, draw = partial(read_batch, rows, 0), Draw(np.array([4, 2]), np.array([1, 1]))
    assert torch.equal(pickle.loads(pickle.dumps(BatchReader(read)))[draw], read(draw))


@pytest.mark.parametrize("loaders", [0, 2])
def test_a_resumed_run_draws_what_the_unbroken_one_did(train, loaders):
    recipe = RANDOM | {"optimizer": "adamw", "learning_rate": 0.01, "eval_data": cases.Masked(7)}
    unbroken = train(**recipe).model_bytes
    assert unbroken != train(seed=1, **recipe).model_bytes
    recipe |= {"save_steps": 1, "keep_checkpoints": 9, "dataloader_workers": loaders}
    run = train(eval_steps=1, **recipe)
    assert run.model_bytes == unbroken
    for step in (4, 3, 1):
        assert train(output_dir=rewind(run, step).folder, **recipe).model_bytes == unbroken
    assert not train(output_dir=run.folder, **recipe).result.trained


def test_a_buffer_that_changes_is_named(train, capsys):
    def loss(model, batch):
        model.offset.add_(0.1)
        return cases.tagging_loss(model, batch)

    train(loss=loss)
    assert "The buffer offset changes in the forward pass" in capsys.readouterr().err


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.heads = nn.ModuleList(nn.Linear(2, 1) for _ in range(2))


def loss_by_flag(model, rows):
    return sum((model.heads[flag](x) - 1).square().sum() for flag, x in rows), len(rows)


BRANCHING = {"model": TwoHeads, "loss": loss_by_flag, "collate": list, "workers": 2}
FLAGGED = [(row % 2, torch.tensor([row / 3, 1.0])) for row in range(2)]


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_workers_may_take_different_branches(train, strategy):
    run = train(train_data=FLAGGED, strategy=strategy, **BRANCHING)
    model = TwoHeads()
    log = cases.reference(model, FLAGGED, loss=loss_by_flag, collate=list, steps=2)
    assert_matches(run, model, log)


@pytest.mark.parametrize(
    "strategy", ["fsdp", *(pytest.param(s, marks=pytest.mark.full) for s in ("zero2", "zero3"))]
)
def test_different_branches_stop_a_strategy_that_would_hang_on_them(train, strategy):
    with pytest.raises(RunError, match=r"path depends on its data.*heads\.0.*heads\.1.*ddp"):
        train(train_data=FLAGGED, strategy=strategy, **BRANCHING)
