"""The adapters for Accelerate, Trainer and Lightning on the device."""

from importlib.util import find_spec

import pytest
import torch

import isotrain
from tests.gpu.devices import DEVICE, ON_GPU
from tests.integrations import cases
from tests.integrations.cases import Job, assert_same, plain_pytorch

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_accelerate(job, resume):
    from tests.integrations.test_accelerate import fit

    return fit(job, save_at=4, resume=resume)


def with_trainer(job, resume):
    from tests.integrations.test_transformers import fit

    saving = {"save_strategy": "steps", "save_steps": 4}
    return fit(job, "out/checkpoint-4" if resume else None, use_cpu=not ON_GPU, **saving)


def with_lightning(job, resume, name="ddp"):
    from tests.integrations.test_lightning import fit

    return fit(job, name, "saved/step=4.ckpt" if resume else None, not resume, accelerator=DEVICE)


def with_lightning_fsdp(job, resume):
    return with_lightning(job, resume, "fsdp")


def launch(fit, job, *, resume=False, workers=1):
    def work():
        ran_on = set()  # The weights can't tell, as Lightning moves them to the CPU at the end.

        def note(module, inputs):
            if isinstance(module, torch.nn.LayerNorm):
                ran_on.add(inputs[0].device.type)

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            outcome = fit(job, resume)
        assert ran_on == {DEVICE}
        return {name: outcome[name] for name in ("losses", "eval_loss")} | {
            "weights": outcome["weights"].cpu()
        }

    layout = {"workers": workers, "device": DEVICE, "threads_per_worker": 1}
    return isotrain.launch(work, **layout, quiet=True).value


NEEDS_LIGHTNING = pytest.mark.skipif(not find_spec("lightning"), reason="it is not installed")
ADAPTERS = [
    with_accelerate,
    with_trainer,
    pytest.param(with_lightning, marks=NEEDS_LIGHTNING),
    pytest.param(with_lightning_fsdp, marks=NEEDS_LIGHTNING),
]


@pytest.mark.parametrize("fit", ADAPTERS)
def test_it_matches_plain_pytorch(fit):
    assert_same(launch(fit, Job()), plain_pytorch(Job()))


@pytest.mark.parametrize("fit", ADAPTERS)
def test_a_resume_draws_the_same_dropout(fit):
    job = Job(noisy=True)
    unbroken = launch(fit, job)
    assert_same(launch(fit, job, resume=True), unbroken, cases.STEPS - 4)


@pytest.mark.parametrize("fit", ADAPTERS[:3])
def test_two_workers_draw_the_same_dropout_as_one(fit):
    job = Job(noisy=True)
    assert_same(launch(fit, job, workers=2), launch(fit, job))
