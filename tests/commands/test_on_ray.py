"""Whole jobs on Ray: on a cluster of several nodes, and on one that isotrain starts."""

import os
import threading
import time

import pytest

import isotrain
from tests.support.network import NetworkGuard, beyond_loopback, listening_sockets, process_tree
from tests.support.runs import (
    Run,
    assert_same_run,
    before_the_job,
    flags,
    interrupted_at,
    killed_once_at,
    start,
    wait_until,
)
from tests.support.tiny import make_rows

pytestmark = pytest.mark.slow


def layouts(run):
    return [(use["launcher"], use["workers"]) for use in run.record["layouts"]]


# Ray Data and two Ray Train runs each start fresh processes: three minutes on busy cores.
@pytest.mark.timeout(900)
def test_a_node_is_removed_mid_run_and_the_result_is_the_same(
    cluster, train, tiny, tmp_path, monkeypatch
):
    options = {"dropout": 0.3, "max_steps": 20, "save_steps": 2}
    options |= {"eval_data": tiny.data("causal-lm", 5), "train_data": tiny.data("causal-lm", 2100)}
    expected, waiting = train("causal-lm", **options), tmp_path / "waiting"

    def wait_to_lose_a_node(worker):
        if worker.world_size == 2:
            waiting.touch()
            while not (tmp_path / "removed").exists():
                time.sleep(0.1)

    def remove_a_node():
        wait_until(waiting.exists, seconds=900)
        cluster.remove_node()
        (tmp_path / "removed").touch()

    before_the_job(monkeypatch, interrupted_at(9, wait_to_lose_a_node))
    threading.Thread(target=remove_a_node, daemon=True).start()
    # An empty cache, so that Ray Data tokenises.
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    run = train("causal-lm", address=cluster.address, workers="1:2", **options)
    assert layouts(run) == [("ray", 2), ("ray", 1)]
    assert run.record["layouts"][1]["first_step"] in (7, 9)
    assert run.record["fingerprints"] == expected.record["fingerprints"]
    assert_same_run(run, expected)


@pytest.mark.parametrize(
    "task", ["classification", pytest.param("causal-lm", marks=pytest.mark.full)]
)
def test_an_exact_run_on_two_nodes_has_one_workers_bytes(cluster, train, task):
    options = {"dropout": 0.3, "max_steps": 12, "exact": True, "optimizer": "adamw"}
    run = train(task, address=cluster.address, workers=2, **options)
    assert layouts(run) == [("ray", 2)]
    assert run.model_bytes == train(task, **options).model_bytes


@pytest.mark.full
def test_a_killed_worker_is_restarted_on_ray(cluster, train, tmp_path, monkeypatch):
    options = {"dropout": 0.3, "max_steps": 20, "save_steps": 2}
    expected = train("classification", **options)
    before_the_job(monkeypatch, killed_once_at(9, tmp_path / "killed"))
    layout = {"address": cluster.address, "workers": 2, "strategy": "fsdp", "max_failures": 1}
    run = train("classification", **layout, **options)
    assert layouts(run) == [("ray", 2), ("ray", 2)]
    assert_same_run(run, expected)


@pytest.mark.full
def test_a_ray_dataset_is_predicted_on_actors_and_comes_back_as_one(cluster, train):
    run, rows = train("classification", max_steps=2), make_rows("classification", 1300)
    with isotrain.connect_ray(cluster.address):
        import ray.data

        answered = isotrain.predict(run, ray.data.from_items(rows), launcher="ray", workers=2)
        assert isinstance(answered, ray.data.Dataset)
        assert answered.take_all() == isotrain.predict(run, rows, threads_per_worker=1)
    scored = isotrain.evaluate(run, rows, address=cluster.address, workers=2)
    assert scored == pytest.approx(isotrain.evaluate(run, rows))


def test_a_ray_that_isotrain_starts_trains_the_same_and_sends_nothing(train, tmp_path):
    options = train.options("classification", 0.3, max_steps=20)
    run, guard, home = Run(options["output_dir"]), NetworkGuard(tmp_path), tmp_path / "home"
    home.mkdir()
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "HF_HUB_OFF"))}
    variables = guard.environment(plain | {"HOME": str(home)})
    words = flags(options | {"launcher": "ray", "workers": 2})
    with start("train", *words, env=variables) as driver:
        wait_until(lambda: run.steps, driver)
        processes, sockets = process_tree(driver.pid), listening_sockets(driver.pid)
        errors = driver.communicate()[1]
    assert driver.returncode == 0, errors
    assert len(errors.splitlines()) <= 15, errors
    assert len(sockets) > 3
    assert (beyond_loopback(sockets), guard.attempts(), list(home.iterdir())) == ([], [], [])
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))
    assert layouts(run) == [("ray", 2)]
    assert_same_run(run, train("classification", **options | {"output_dir": tmp_path / "alone"}))
