"""The plan against the kernel's record of a real worker's peak memory."""

import sys

import pytest
import torch

from benchmarks.plan_accuracy import measure, plan
from tests.support.tiny import build

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.skipif(torch.version.cuda is not None, reason="CUDA's libraries take memory too"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Large enough that the libraries are less than half of the peak."""
    folder = tmp_path_factory.mktemp("llama")
    small, tokenizer = build("llama", dropout=0.0)
    config = small.config
    config.update({"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8})
    config.update({"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64})
    type(small)(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"lora-rank": 8},
        {"gradient-checkpointing": True, "save-steps": 1},
        {"workers": 2, "strategy": "fsdp"},
    ],
    ids=["lora", "recomputing and saving", "fsdp"],
)
def test_the_estimate_is_within_15_percent_of_the_peak(model, tiny, options):
    run = {"model": model, "train-data": tiny.data("causal-lm", count=400), "device": "cpu"}
    run |= {"max-length": 64, "global-batch-size": 20, "max-steps": 2, "quiet": True, **options}
    assert plan(run).peak_bytes == pytest.approx(measure(run), rel=0.15)
