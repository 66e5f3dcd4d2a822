import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from isotrain.commands.train import worker_modules
from isotrain.config.commands import TrainOptions
from isotrain.config.layout import Placement
from isotrain.errors import WorkerLostError
from isotrain.events import Restarting
from isotrain.workers.base import Supervision
from isotrain.workers.launchers import open_launcher
from tests.workers import jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers import"),
]

NOTES_ITS_IMPORTER = "import os\nIMPORTED_BY = os.getpid()\n"
STARTS_A_THREAD = """
import concurrent.futures
POOL = concurrent.futures.ThreadPoolExecutor(1)
POOL.submit(int).result()
"""
# As NVIDIA's driver does, it answers 3 until it has been initialised.
CUDA_DRIVER = """
static int status = 3;
int cuInit(unsigned flags) { return status = 0; }
int cuDeviceGetCount(int *count) { *count = 0; return status; }
"""
NOTES_VARIABLES = """
import os
READ, get = set(), type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: READ.add(name) or get(self, name)
"""


@pytest.fixture
def warmed(tmp_path, monkeypatch):
    """`with warmed(first="code") as launcher` preloads a module `first`, and then `more`."""
    monkeypatch.syspath_prepend(tmp_path)

    @contextlib.contextmanager
    def warmed(more=(), workers=1, **modules):
        for name, code in modules.items():
            (tmp_path / f"{name}.py").write_text(NOTES_ITS_IMPORTER + code)
        placement = Placement(workers=workers, device="cpu", threads_per_worker=2)
        launcher = open_launcher(placement, restartable=True)
        with launcher.warming_up([*modules, *more]), launcher:
            yield launcher

    return warmed


def imported_here(*names):
    return [os.getpid() == __import__(name).IMPORTED_BY for name in names]


def test_workers_inherit_the_libraries_but_no_threads_seeds_or_rank(warmed, tmp_path):
    def job(worker):
        inherited = {name for name in modules if name in sys.modules}
        read_on_import = set(sys.modules["first"].READ)
        import numpy as np
        import torch

        from isotrain.workers import group

        products = torch.ones(512, 512) @ torch.ones(512, 512)
        assert products.sum() == (np.ones((512, 512)) @ np.ones((512, 512))).sum() == 512**3
        assert torch.get_num_threads() == 2
        return inherited, read_on_import, group.gather((torch.rand(1).item(), np.random.rand()))

    modules = worker_modules(TrainOptions(model="model", train_data="rows.csv", lora_rank=4))
    with warmed(modules, workers=2, first=NOTES_VARIABLES) as launcher:
        inherited, read_on_import, draws = launcher.run(job, Supervision(tmp_path))
    assert inherited == set(modules)
    assert "HF_HUB_OFFLINE" in read_on_import
    assert not read_on_import & {"RANK", "LOCAL_RANK", "ACCELERATE_USE_CPU"}
    assert len({*draws[0], *draws[1]}) == 4


def test_a_module_that_starts_a_thread_is_imported_after_the_fork(warmed, tmp_path):
    def job(worker):
        here = imported_here("first", "second", "third")
        return here, sys.modules["second"].POOL.submit(int, "7").result(timeout=20)

    with warmed(first="", second=STARTS_A_THREAD, third="") as launcher:
        assert launcher.run(job, Supervision(tmp_path)) == ([False, True, True], 7)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_module_that_starts_cuda_is_imported_after_the_fork(warmed, tmp_path):
    library = tmp_path / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=CUDA_DRIVER, text=True, check=True)
    loads = f"import ctypes\nCUDA = ctypes.CDLL({str(library)!r})\n"
    with warmed(first=loads, second="import first\nfirst.CUDA.cuInit(0)\n") as launcher:
        here = launcher.run(lambda _: imported_here("first", "second"), Supervision(tmp_path))
    assert here == [False, True]


def test_the_server_outlives_a_sigterm_and_a_worker_and_is_replaced_if_lost(warmed, tmp_path):
    def job(worker):
        attempt = len(list(tmp_path.glob("attempt-*")))
        (tmp_path / f"attempt-{attempt}").touch()
        worker.emit((os.getpid(), os.getppid()))
        if attempt == 0:
            os.kill(os.getppid(), signal.SIGTERM)
            os._exit(3)
        if attempt == 1:
            os.kill(os.getppid(), signal.SIGKILL)
            jobs.wait_until(lambda: False)

    events = []
    with warmed() as launcher:
        launcher.run(job, Supervision(tmp_path, events.append, max_failures=2))
    assert [type(event) for event in events[1::2]] == [Restarting, Restarting]
    assert "exited with status 3" in events[1].reason
    workers, servers = zip(*events[::2], strict=True)
    assert servers[0] == servers[1] != servers[2]
    processes = [each for each in psutil.process_iter() if each.pid in workers + servers]
    jobs.wait_until(lambda: not jobs.survivors(processes), 15)


def test_a_crash_during_the_imports_is_reported_with_its_output(warmed, tmp_path):
    crashes = "print('bad library')\nos._exit(9)\n"
    with (
        warmed(first=crashes) as launcher,
        pytest.raises(WorkerLostError, match=r"starts the workers exited with status 9\. bad lib"),
    ):
        launcher.run(jobs.describe, Supervision(tmp_path))
