"""These tests run on a CUDA GPU if there is one, and otherwise on the CPU at smaller sizes.

Run them with `make test-gpu`. Together with any other tests, they use the CPU.
"""

import random
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from isotrain.workers.launchers import LAUNCHERS
from isotrain.workers.machine import claim_device, describe_device
from tests.gpu.devices import DEVICE, GPUS, ON_GPU, SharingLauncher
from tests.support import tiny as tiny_models


def pytest_report_header():
    device = describe_device(torch.device(DEVICE))
    return f"device: {device}, GPUs: {GPUS}, torch {torch.__version__}"


@pytest.fixture(autouse=True)
def on_the_device(request, pooled_workers, monkeypatch):
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if parameters.get("strategy", "").startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    claim_device(DEVICE, 0)
    if ON_GPU:
        monkeypatch.setitem(LAUNCHERS, "local", f"{SharingLauncher.__module__}:SharingLauncher")


@pytest.fixture
def train(train):
    """The usual `train`, on the device, and in fp32 unless a test says otherwise."""
    train.options = partial(train.options, device=DEVICE, precision="fp32")
    return train


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Options for a task with dropout on, and with rows that fill several blocks of a GPU kernel.

    A kernel that adds up its blocks in a varying order would look deterministic on tiny rows.
    """
    width, longest = (128, 500) if ON_GPU else (16, 24)
    folder = tmp_path_factory.mktemp("large")

    def options(task, family=None):
        family = family or {"causal-lm": "gpt2", "sft": "llama"}.get(task, "bert")
        model, data = folder / f"{task}-{family}", folder / f"{task}.jsonl"
        if not model.exists():
            torch.manual_seed(0)
            size = {"hidden_size": width, "max_position_embeddings": 2 * longest}
            for part in tiny_models.build(family, 0.3, **size, initializer_range=0.05):
                part.save_pretrained(model)
            generator, column = random.Random(0), "prompt" if task == "sft" else "text"
            rows = tiny_models.make_rows(task, 37)
            for row in rows:
                row[column] += " " + tiny_models.sentence(generator, generator.randrange(longest))
            tiny_models.write_rows(data, rows)
        recipe = {"max_length": 2 * longest, "micro_batch_tokens": 8 * longest, "max_steps": 8}
        return recipe | {"model": model, "train_data": data, "learning_rate": 0.02}

    return options
