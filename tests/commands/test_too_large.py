import huggingface_hub
import pytest

import isotrain
from isotrain.commands import too_large
from isotrain.config.commands import TrainOptions
from isotrain.models.source import Source
from isotrain.system.memory import HostMemory
from isotrain.workers.machine import Hardware
from tests.support import llama_8b

GIB = 2**30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llama_8b.write_config(tmp_path_factory.mktemp("large") / "8b")


@pytest.fixture
def memory(monkeypatch):
    """Sets the size of a machine that has no swap, and none of whose memory is free."""
    swap = too_large.psutil.swap_memory()._replace(total=0)
    monkeypatch.setattr(too_large.psutil, "swap_memory", lambda: swap)
    return lambda size: monkeypatch.setattr(too_large, "host_memory", lambda: HostMemory(size, 0))


def vet(model, hardware, **options):
    launcher = type("Launcher", (), {"hardware": lambda _: hardware})()
    settings = TrainOptions(model=model, train_data="rows", **options)
    too_large.refuse_if_too_large(settings, launcher, Source("8b", model, None))


def test_train_refuses_before_it_asks_the_hub_for_weights(
    model, tiny, tmp_path, memory, monkeypatch
):
    asked = []

    def download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return model

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    memory(64 * GIB)
    with pytest.raises(isotrain.InputError, match=r"(?s)doesn't fit.*--lora-rank 16.*changes"):
        isotrain.train(model="some/8b", train_data=tiny.data("sft"), output_dir=tmp_path / "run")
    assert "*.json" in asked
    assert not any("safetensors" in pattern or ".bin" in pattern for pattern in asked)
    assert not (tmp_path / "run").exists()


def test_on_gpus_it_names_the_layout_that_fits(model):
    gpu = Hardware("cuda", True, 80 * GIB)
    with pytest.raises(isotrain.InputError, match="fit with --strategy fsdp, which keeps"):
        vet(model, gpu, workers=8)
    vet(model, gpu, workers=2, strategy="fsdp")
    vet(model, gpu, lora_rank=8)
    vet(model, gpu, optimizer="sgd")
    vet(model, gpu, freeze="layers")


def test_the_limit_is_exactly_the_state_of_the_smallest_possible_task(model):
    state = 16 * llama_8b.WEIGHTS
    vet(model, Hardware("cuda", True, state), task="sft")
    vet(model, Hardware("cuda", True, state - 1))  # A classifier has no large output layer.
    with pytest.raises(isotrain.InputError, match="doesn't fit"):
        vet(model, Hardware("cuda", True, state - 1), task="sft")


def test_cpu_workers_share_one_machine_unless_ray_places_them(model, memory):
    memory(200 * GIB)
    vet(model, Hardware("cpu"))
    vet(model, Hardware("cpu"), workers=2, strategy="fsdp")
    vet(model, Hardware("cpu"), workers=2, address="auto")
    with pytest.raises(isotrain.InputError, match=r"a worker has 100\.0 GiB"):
        vet(model, Hardware("cpu"), workers=2)


def test_under_torchrun_the_other_nodes_workers_count(model, monkeypatch):
    started = {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    gpu = Hardware("cuda", True, 80 * GIB)
    with pytest.raises(isotrain.InputError, match="doesn't fit"):
        vet(model, gpu, strategy="fsdp")
    for name, value in started.items():
        monkeypatch.setenv(name, value)
    vet(model, gpu, strategy="fsdp")


def test_a_finished_run_opens_on_a_machine_of_any_size(train, memory):
    options = train.options("classification", max_steps=1)
    isotrain.train(**options)
    memory(1024)
    assert not isotrain.train(**options).trained
    with pytest.raises(isotrain.InputError, match="doesn't fit"):
        isotrain.train(**options | {"output_dir": options["output_dir"].with_name("other")})
