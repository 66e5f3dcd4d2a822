"""The Ray launcher on a cluster that it joins: a head without CPUs, and two one-CPU nodes."""

import dataclasses
import functools
import os
import signal
import time

import psutil
import pytest

from isotrain.config.layout import Placement
from isotrain.errors import InputError, StoppedError, WorkerError, WorkerLostError
from isotrain.events import Restarting
from isotrain.workers.base import Supervision
from isotrain.workers.launchers import open_launcher
from tests.support.network import beyond_loopback, listening_sockets
from tests.workers import jobs

pytestmark = pytest.mark.slow


def join(cluster, workers=2, **options):
    return open_launcher(Placement(address=cluster.address, workers=workers, **options))


def read_report_and_wait(seen, unseen, checkpoint, worker):
    description = jobs.describe(worker)
    worker.emit(("folders", seen.local_path(), unseen.local_path(), unseen.local_path()))
    worker.report({"loss": 2.0})
    worker.report({"loss": 1.0}, str(checkpoint))
    worker.emit("waiting")
    while jobs.total_of(worker.stop_requested()) < worker.world_size:
        time.sleep(0.05)
    return description, os.environ["COLOUR"]


def test_a_job_runs_across_nodes_quietly_with_live_events(cluster, tmp_path, capfd):
    folder = tmp_path / "tokens"
    (folder / "part").mkdir(parents=True)
    (folder / "part" / "ids").write_bytes(b"\0\1\2")
    (folder / "empty").touch()
    events, sockets = [], []

    def on_event(event):
        events.append(event)
        if events.count("waiting") == 2:
            sockets.extend(listening_sockets(os.getpid()))
            supervision.stop.set()

    supervision = Supervision(tmp_path / "logs", on_event)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with join(cluster, runtime_env={"env_vars": {"COLOUR": "teal"}}) as launcher:
        assert launcher.hardware().device_type == "cpu"
        seen = launcher.share(folder)
        unseen = dataclasses.replace(seen, path=tmp_path / "not-mounted-on-the-nodes")
        job = functools.partial(read_report_and_wait, seen, unseen, folder)
        description, colour = launcher.run(job, supervision)
        assert [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)] == handlers

    assert (description["sum"], description["threads"], colour) == (3, 1, "teal")
    assert [description["environment"][index] for index in (0, 1, 4)] == ["0", "2", "1"]
    assert [event for event in events if event[0] == 1] == [(1, 0), (1, 1), (1, 2)]
    assert launcher.reports == [{"loss": 1.0, "checkpoint": str(folder)}]
    assert sockets
    assert beyond_loopback(sockets) == []

    folders = [event[1:] for event in events if event[0] == "folders"]
    assert len({copy for _, copy, _ in folders}) == 2
    for original, copy, again in folders:
        assert (original, again) == (folder, copy)
        assert (copy / "part" / "ids").read_bytes() == b"\0\1\2"
        assert (copy / "empty").exists()

    log = (tmp_path / "logs" / "ray.log").read_text()
    assert "printed by worker 0" in log
    assert "printed by worker 1" in log
    assert capfd.readouterr() == ("", "")


def test_a_workers_exception_comes_back_and_is_not_retried(cluster, tmp_path):
    events = []
    with join(cluster) as launcher, pytest.raises(WorkerError) as raised:
        launcher.run(jobs.last_worker_raises, Supervision(tmp_path, events.append, max_failures=3))
    assert str(raised.value).startswith("Worker 1 failed")
    assert str(raised.value).endswith("ValueError: row 7 is bad")
    assert events == []


def test_missing_hardware_fails_with_wanted_and_available(cluster):
    with (
        join(cluster, device="cuda", cluster_timeout=1) as launcher,
        pytest.raises(InputError, match=r"wanted 2 .* 1 GPU each, available 0\b.* 2 CPU and 0 GPU"),
    ):
        launcher.hardware()


def test_a_stop_during_start_up_does_not_wait_for_the_workers(cluster, tmp_path):
    supervision = Supervision(tmp_path)
    supervision.stop.set()
    with join(cluster) as launcher, pytest.raises(StoppedError, match="Stopped"):
        launcher.run(jobs.refuse, supervision)


def test_maps_stream_in_order_on_actors_and_on_tasks(cluster, tmp_path, capfd):
    square = jobs.load_squarer(None)
    with join(cluster) as launcher:
        loads = jobs.check_streams_in_order(
            lambda items: launcher.map(jobs.load_squarer, items, tmp_path)
        )
        assert len(loads) == len({pid for pid, _ in loads}) <= 2
        jobs.check_streams_in_order(lambda items: launcher.preprocess(square, items))
        with pytest.raises(InputError, match=r"^line 9 is bad$"):
            list(launcher.preprocess(square, [1, -1, *range(50)]))
        assert list(launcher.preprocess(lambda item: os.getpid(), [0])) != [os.getpid()]
        assert list(launcher.preprocess(square, [])) == []
    assert capfd.readouterr() == ("", "")


def load_nothing(device):
    raise InputError("no such model")


@pytest.mark.full
def test_a_map_runs_on_the_users_own_ray_and_leaves_it_connected(cluster, tmp_path):
    import ray

    from isotrain.workers.ray.connection import connected

    with connected(cluster.address, None):
        with (
            open_launcher(Placement(launcher="ray", workers=2)) as launcher,
            pytest.raises(InputError, match=r"^no such model$"),
        ):
            list(launcher.map(load_nothing, [1], tmp_path))
        assert ray.is_initialized()


def die_once_on_five(marker, item):
    if item == 5 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return item


@pytest.mark.full
def test_a_map_outlives_a_lost_worker_but_not_an_item_that_always_kills(cluster, tmp_path):
    function = functools.partial(die_once_on_five, tmp_path / "died")
    with join(cluster) as launcher:
        assert list(launcher.map(lambda device: function, range(30), tmp_path)) == list(range(30))
        assert (tmp_path / "died").exists()
        with pytest.raises(WorkerLostError):
            list(launcher.preprocess(lambda item: os._exit(1), [0]))


@pytest.mark.full
def test_a_killed_worker_is_retried_only_when_allowed(cluster, tmp_path):
    events = []
    with join(cluster, "1:2") as launcher:
        with pytest.raises(WorkerLostError, match="memory"):
            launcher.run(
                functools.partial(jobs.last_worker_dies_once, tmp_path / "a"), Supervision(tmp_path)
            )
        job = functools.partial(jobs.last_worker_dies_once, tmp_path / "b")
        assert launcher.run(job, Supervision(tmp_path, events.append, max_failures=1)) == 2
    assert [type(event) for event in events] == [Restarting]


def announce_size_until_stopped(worker):
    jobs.total_of(0)
    if worker.rank == 0:
        worker.emit(worker.world_size)
    while not jobs.total_of(worker.stop_requested()):
        time.sleep(0.05)
    raise StoppedError("wound up")


@pytest.mark.full
@pytest.mark.parametrize("node", [0, 1])
def test_an_elastic_job_goes_on_when_a_node_leaves_and_when_one_joins(cluster, tmp_path, node):
    events = []
    steps = [lambda: cluster.remove_node(cluster.nodes[node]), cluster.add_node]

    def on_event(event):
        events.append(event)
        if isinstance(event, int):
            (steps.pop(0) if steps else supervision.stop.set)()

    supervision = Supervision(tmp_path, on_event)
    with join(cluster, "1:2") as launcher, pytest.raises(StoppedError, match="wound up"):
        launcher.run(announce_size_until_stopped, supervision)
    assert events == [
        2,
        Restarting("A node left the cluster."),
        1,
        Restarting("The cluster has room for more workers."),
        2,
    ]


@pytest.mark.full
def test_an_interrupt_ends_the_workers_and_frees_the_cluster(cluster, tmp_path):
    workers = []

    def on_event(pid):
        workers.append(psutil.Process(pid))
        if len(workers) == 2:
            raise KeyboardInterrupt

    with join(cluster) as launcher:
        with pytest.raises(KeyboardInterrupt):
            launcher.run(jobs.run_until_stopped, Supervision(tmp_path, on_event))
        jobs.wait_until(lambda: not jobs.survivors(workers), 15)
        with pytest.raises(InputError, match=r"^no such column$"):
            launcher.run(jobs.refuse, Supervision(tmp_path))
