"""Adam's constants and the schedule's floor, in whole runs, against a plain PyTorch loop."""

import pytest
import torch
from transformers import get_wsd_schedule

import isotrain
from isotrain.engine.order import RowOrder
from tests.support import reference
from tests.support.runs import Run, largest_difference
from tests.workloads.custom import cases

SETTINGS = {
    "optimizer": "adamw",
    "adam_betas": "0.5,0.7",
    "adam_epsilon": 0.01,
    "weight_decay": 0,
    "learning_rate": 0.02,
    "min_learning_rate": 0.01,
    "lr_scheduler": "wsd",
    "decay_steps": 3,
    "warmup_steps": 0,
    "max_steps": 5,
    "max_grad_norm": 0,
    "global_batch_size": 5,
}
LAYOUTS = [
    {},
    {"workers": 2, "strategy": "fsdp"},
    pytest.param({"workers": 2, "exact": True}, marks=pytest.mark.slow),
    pytest.param({"workers": 2, "strategy": "fsdp", "exact": True}, marks=pytest.mark.slow),
    {"workers": 2, "strategy": "zero3"},
    pytest.param({"workers": 2, "strategy": "zero1"}, marks=pytest.mark.full),
    pytest.param({"workers": 2, "strategy": "zero2"}, marks=pytest.mark.full),
]


def train_plainly(model, rows, mean_loss):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, (0.5, 0.7), eps=0.01, weight_decay=0)
    schedule = get_wsd_schedule(optimizer, 0, 3, 5, decay_type="linear", min_lr_ratio=0.5)
    for step in range(1, 6):
        mean_loss([rows[row] for row in RowOrder(len(rows), 5, seed=0).rows_of(step)]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def assert_trained_alike(run, model):
    expected = {name: model.state_dict()[name] for name in run.weights}
    assert largest_difference(run.weights, expected) < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_users_model(layout, tmp_path, pooled_workers):
    model, rows = cases.fixed_tagger(), cases.sequences(13)

    def mean_loss(batch):
        total, count, _ = cases.tagging_loss(model, cases.pad(batch))
        return total / count

    train_plainly(model, rows, mean_loss)
    code = {"model": cases.fixed_tagger, "loss": cases.tagging_loss, "collate": cases.pad}
    isotrain.train(
        train_data=rows, output_dir=tmp_path, threads_per_worker=1, **code, **SETTINGS, **layout
    )
    assert_trained_alike(Run(tmp_path), model)


def test_a_built_in_task(train, tiny):
    model, tokenizer = reference.load("sft", tiny.model("llama"))
    rows = reference.examples("sft", reference.read_rows(tiny.data("sft")), tokenizer, model.config)
    train_plainly(model, rows, lambda batch: model(**reference.collate(batch)).loss)
    assert_trained_alike(train("sft", **SETTINGS), model)
