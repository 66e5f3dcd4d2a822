import os

import pytest
import torch

from isotrain.config.layout import Placement
from isotrain.errors import InputError
from isotrain.workers.launchers import open_launcher
from isotrain.workers.machine import usable_cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "9900000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_limit_caps_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("launcher", ["local", "ray"])
def test_too_few_gpus_is_refused_with_wanted_and_available(launcher):
    gpus = torch.cuda.device_count()
    placement = Placement(workers=gpus + 2, device="cuda", launcher=launcher)
    with (
        pytest.raises(InputError, match=f"wanted {gpus + 2} .* available {gpus}"),
        open_launcher(placement) as opened,
    ):
        opened.hardware()
