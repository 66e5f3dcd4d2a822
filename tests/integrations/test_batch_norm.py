"""Under every adapter, BatchNorm's running statistics don't depend on the number of workers."""

import importlib
from dataclasses import dataclass

import pytest
import torch

from tests.integrations.cases import Job, assert_same, launch


@dataclass(frozen=True)
class NormedJob(Job):
    def model(self):
        model = super().model()
        # A micro-batch may have one row, so its statistics are taken over that row's features.
        norm = torch.nn.Unflatten(1, (1, -1)), torch.nn.BatchNorm1d(1), torch.nn.Flatten()
        model.classifier = torch.nn.Sequential(*norm, model.classifier)
        return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "arguments"), [("accelerate", ()), ("transformers", ()), ("lightning", ("ddp",))]
)
def test_evaluation_is_the_same_on_one_worker_and_on_two(adapter, arguments):
    fit = importlib.import_module(f"tests.integrations.test_{adapter}").fit
    alone, two = (launch(fit, NormedJob("classifier"), *arguments, workers=n).value for n in (1, 2))
    assert_same(two, alone)
