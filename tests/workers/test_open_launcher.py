import subprocess
import sys

import pytest

from isotrain.config.layout import Placement
from isotrain.workers.launchers import open_launcher


@pytest.mark.parametrize(
    ("options", "restartable", "name"),
    [
        ({}, False, "in-process"),
        ({"workers": 1, "launcher": "local"}, False, "in-process"),
        ({}, True, "local"),
        ({"workers": 2}, False, "local"),
        ({"launcher": "ray"}, False, "ray"),
        ({"address": "127.0.0.1:6379"}, False, "ray"),
    ],
)
def test_the_placement_chooses_the_launcher(options, restartable, name):
    assert open_launcher(Placement(**options), restartable=restartable).name == name


def test_choosing_local_workers_imports_neither_ray_nor_torch():
    script = """
import sys
from isotrain.workers.launchers import Placement, open_launcher
open_launcher(Placement(workers=2))
print({"ray", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
