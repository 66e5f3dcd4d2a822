"""A user's own model, data and loss on the device."""

import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import isotrain
from tests.gpu.devices import DEVICE
from tests.support.runs import Run, assert_same_run, largest_difference, rewind
from tests.workloads.custom import cases

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tmp_path):
    numbers = itertools.count()

    def train(**changes):
        options = cases.RECIPE | {
            "model": cases.fixed_tagger,
            "train_data": cases.sequences(13),
            "collate": cases.pad,
            "loss": cases.tagging_loss,
            "output_dir": tmp_path / f"run-{next(numbers)}",
            "threads_per_worker": 1,
            "device": DEVICE,
            "precision": "fp32",
        }
        options |= changes
        return Run(options["output_dir"], isotrain.train(**options))

    return train


@dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor


def loss_of_dataclass(model, batch):
    assert batch.tokens.device.type == DEVICE
    return cases.tagging_loss(model, batch.tokens)


def rmsprop(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.RMSprop(trained, lr=0.01, momentum=0.5, eps=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"collate": lambda rows: Batch(cases.pad(rows)), "loss": loss_of_dataclass},
        {"dataloader_workers": 1},
        {"strategy": "fsdp"},
        {"workers": 2},
    ],
)
def test_it_matches_plain_pytorch(train, changes):
    held_out, model = cases.sequences(7), cases.fixed_tagger()
    run, log = train(eval_data=held_out, **changes), cases.reference(model, cases.sequences(13))
    for name in log[0]:
        assert run.column(name) == pytest.approx([line[name] for line in log], rel=1e-4, abs=1e-5)
    assert largest_difference(run.weights, model.state_dict()) <= 1e-5
    total, count, _ = cases.tagging_loss(model, cases.pad(held_out))
    assert run.result.metrics["eval_loss"] == pytest.approx((total / count).item(), abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_own_optimiser_resumes(train, strategy):
    recipe = {"optimizer": rmsprop, "learning_rate": None, "save_steps": 4, "strategy": strategy}
    run = train(output_dir=rewind(train(**recipe), 4).folder, **recipe)
    model = cases.fixed_tagger()
    cases.reference(model, cases.sequences(13), optimizer=rmsprop)
    assert largest_difference(run.weights, model.state_dict()) <= 1e-5


def test_a_model_that_is_on_the_device_already_trains_the_same(train):
    assert_same_run(train(model=lambda: cases.fixed_tagger().to(DEVICE)), train())


def test_data_that_is_on_the_device_already_trains_the_same(train):
    assert_same_run(train(train_data=[row.to(DEVICE) for row in cases.sequences(13)]), train())


class Reader(nn.Module):
    """Layers that cuDNN runs. Its LSTM keeps dropout state of its own between passes."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(cases.VOCABULARY, 8)
        self.convolution = nn.Conv1d(8, 8, 3, padding=1)
        self.lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.3, batch_first=True)
        self.head = nn.Linear(8, cases.VOCABULARY)

    def forward(self, tokens):
        hidden = F.gelu(self.convolution(self.embedding(tokens).mT).mT)
        return self.head(self.lstm(hidden)[0])


def test_convolutions_and_recurrent_dropout_are_exact_after_a_resume_and_on_two_workers(train):
    options = {"model": Reader, "exact": True, "save_steps": 4}
    run = train(**options)
    expected = run.model_bytes
    assert train(**options, output_dir=rewind(run, 4).folder).model_bytes == expected
    assert train(**options, workers=2).model_bytes == expected
