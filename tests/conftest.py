import gc
import os
import signal
from pathlib import Path

import pytest

from tests.support import tiers
from tests.support.heap import freeze_new_imports
from tests.support.pool import WorkerPool


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test reaches the hub or the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MPLCONFIGDIR", str(tmp_path_factory.mktemp("matplotlib")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(autouse=True)
def undrawn_reports(request, monkeypatch):
    """Drawing takes longer than a tiny run does, so only the tests that look at charts get them."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("isotrain.runs.report.charts.draw", lambda *_, **__: "")


def pytest_configure(config):
    # The other tests expect CPU workers, so a GPU is used only when tests/gpu runs by itself.
    gpu_tests = config.rootpath / "tests" / "gpu"
    if not all(Path(word).resolve().is_relative_to(gpu_tests) for word in config.args):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Read once, when the libraries are imported.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_MODULES_CACHE"] = str(config.rootpath / ".pytest_cache" / "modules")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # A shell's background jobs ignore SIGINT, and so would the programs that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton would report its frozen objects as leaks.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the libraries creates many objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by marker.
def pytest_collection_modifyitems(items):
    for item in filter(tiers.has_slow_layout, items):
        item.add_marker(pytest.mark.slow)
    items.sort(key=tiers.start_position)


def pytest_runtest_logstart():
    freeze_new_imports()


def pytest_make_parametrize_id(val, argname):
    """Leave bytes out of test names: archives hold the time, and xdist needs equal names."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def pool(private_environment):
    pool = WorkerPool()
    yield pool
    pool.close()


@pytest.fixture
def pooled_workers(pool, monkeypatch):
    """Makes `workers=N` use processes that are already running."""
    pool.install(monkeypatch)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def train(tiny, tmp_path, pooled_workers):
    """`train("classification", workers=2)`: a task's tiny recipe with changes, as a `Run`."""
    from tests.support.runs import Trainer

    return Trainer(tiny, tmp_path)


@pytest.fixture(scope="module")
def running_cluster():
    """Ends with the file: its token is in the environment, and other tests start their own Ray."""
    from tests.support.ray_cluster import RayCluster

    with RayCluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    """A Ray cluster on loopback: a head without CPUs, and two nodes with one CPU each."""
    running_cluster.resize(2)
    return running_cluster
