"""A task may draw random numbers when it collates, as masked language modelling does."""

from unittest import mock

import pytest
import torch

from isotrain.workloads.text.tasks.sequence import SequenceTask
from tests.support.runs import assert_same_run, before_the_job


def hiding_tokens(worker):
    def collate(self, examples, real=SequenceTask.collate):
        batch = real(self, examples)
        hidden = torch.rand(batch["input_ids"].shape) < 0.4
        return batch | {"input_ids": batch["input_ids"].masked_fill(hidden, 4)}

    return mock.patch.object(SequenceTask, "collate", collate)


@pytest.mark.parametrize("exact", [False, True])
def test_training_and_evaluation_draw_alike_on_one_and_two_workers(train, monkeypatch, exact):
    options = {"max_steps": 8, "eval_fraction": 0.3, "eval_steps": 4, "exact": exact}
    unhidden = train("classification", 0.3, **options)
    before_the_job(monkeypatch, hiding_tokens)
    alone, two = (train("classification", 0.3, workers=count, **options) for count in (1, 2))
    assert_same_run(two, alone)
    assert not exact or two.model_bytes == alone.model_bytes
    assert abs(alone.column("loss")[0] - unhidden.column("loss")[0]) > 1e-3
