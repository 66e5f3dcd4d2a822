"""A whole step on the meta device, which has no values to wait for and meets no other device."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from isotrain.config.recipe import ModelChoice, Optimization
from isotrain.config.resolved import WeightPlan
from isotrain.engine import step
from isotrain.engine.feed import Feed
from isotrain.engine.order import RowOrder
from isotrain.engine.plan import Budget, Sharing
from isotrain.models.building import Loaded, enable_gradient_checkpointing
from isotrain.models.fast import speed_up
from isotrain.models.lora import add_adapters
from isotrain.strategies import strategy_class
from isotrain.strategies.base import Setup
from isotrain.strategies.objective import Objective
from isotrain.strategies.optimizer import UpdateRule
from isotrain.workloads.text.examples import TextExamples
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.classification import Classification
from isotrain.workloads.text.tasks.embedding import Embedding
from isotrain.workloads.text.tasks.sft import SupervisedFineTuning
from isotrain.workloads.text.workload import task_loss
from tests.support.families import build
from tests.support.tiny import text_tokenizer

META = torch.device("meta")
LENGTHS = np.array([19, 3, 9, 12, 5, 2])


class Cache:
    lengths = target_counts = staticmethod(LENGTHS.__getitem__)

    def read(self, rows):
        example = {"label": np.array([1]), "weight": 1.0}
        example |= {"passage_input_ids": np.arange(5), "ends": np.array([5])}
        return [example | {"input_ids": np.arange(length)} for length in LENGTHS[rows]]


class Unfused(UpdateRule):
    """The fused optimiser has no kernel for the meta device."""

    def build(self, model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(
    ("family", "lora", "exact"),
    [("bert", False, False), ("gpt2", False, False), ("llama", True, False), ("bert", False, True)],
)
def test_a_step_never_waits_for_the_device(monkeypatch, request, family, lora, exact):
    encodes = family == "bert"
    model = build(family, "SequenceClassification" if encodes else "CausalLM", 0.3)
    kind = Classification if encodes else SupervisedFineTuning
    task = kind(TaskSettings(task=kind.name, max_length=32), model.config, text_tokenizer())
    if lora:
        enable_gradient_checkpointing(model)
        choice = ModelChoice(model="m", lora_rank=2, lora_dropout=0.3)
        model = add_adapters(Loaded(model), choice, WeightPlan(learnt_tokens=[2, 4]))
    speed_up(model)
    assert_never_waits(monkeypatch, request, task, model, exact)


def test_nor_does_one_with_a_coupled_loss_and_running_statistics(monkeypatch, request):
    model = build("bert", "", 0.3)
    model.norm = torch.nn.BatchNorm1d(2)
    details = {"scale": 20, "encoder": {}}
    settings = TaskSettings(task="embedding", max_length=32, details=details)
    speed_up(model)
    assert_never_waits(
        monkeypatch, request, Embedding(settings, model.config, text_tokenizer()), model
    )


def assert_never_waits(monkeypatch, request, task, model, exact=False):
    objective = Objective(model.to(META), partial(task_loss, task), None, packed=True)
    setup = Setup(lambda: objective, Unfused(Optimization()), META)
    strategy = strategy_class("ddp", exact=exact)(setup)
    request.addfinalizer(strategy.close)
    examples = TextExamples(task, Cache(), "train_data")
    feed = Feed(
        examples,
        RowOrder(6, 6, 0),
        0,
        Budget(30),
        META,
        Sharing(True, True, coupled=bool(task.coupling)),
    )
    schedule = SimpleNamespace(rate=lambda _: 0.1)
    stepper = step.Stepper(strategy, feed, schedule, keys_dropout=True, coupling=task.coupling)
    stepper.statistics.watch([model])

    # The step ends by starting a copy of its loss and norm to the host.
    monkeypatch.setattr(step, "PendingResult", lambda _s, _r, _t, scalars, *_: scalars)
    assert len(feed.plan(1)) > 1
    assert stepper.take(1, step.StopSaveRequest()).is_meta
