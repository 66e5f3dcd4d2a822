"""Runs on a Ray cluster whose nodes share only the run's folder."""

import importlib.util
import json
import os
import shutil
import sys
import time

import pytest

import isotrain
from tests.support.hosts import Hosts
from tests.support.ray_hosts import RAY, RayOnHosts
from tests.support.runs import PROGRAM, Run, flags, wait_until
from tests.workers.hosts.launching import with_own_copies

STALL_SECONDS = 20


def layouts(run):
    return [layout["workers"] for layout in run.record["layouts"]]


def spoil(weights):
    """Change a weight, but neither the file's size nor its time."""
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-400] + bytes(400))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.timeout(1800)  # Ray starts its workers four times, and waits for two lost nodes.
def test_a_run_outlives_a_cut_link_and_a_lost_host(options, gate, alone):
    run = Run(options["output_dir"])
    with Hosts(3) as hosts:
        head, second, third = hosts
        options = with_own_copies(options, [head, second])
        spoil(second.folder / "model" / "model.safetensors")
        (head.folder / "model" / "unused.onnx").write_bytes(b"large")
        cluster = RayOnHosts(hosts)
        cluster.join(second)
        cluster.join(third)
        layout = {"address": "auto", "workers": "1:2", "stall_timeout": STALL_SECONDS}
        words = flags(options | layout | {"max_failures": 2})
        driver = head.start(sys.executable, *gate.command, "train", *words)
        gate.run_to(4, 2, driver)

        if hosts.have_links:
            for node in (second, third):
                [copy] = node.cache.glob("shared/*/model.safetensors")
                assert copy.read_bytes() == (head.folder / "model" / copy.name).read_bytes()
                assert not (copy.parent / "unused.onnx").exists()
            third.cut_link()
            gate.open_to(8)
            time.sleep(2)
            assert max(run.steps) <= 4
            third.restore_link()
            gate.run_to(8, 2, driver)
            assert layouts(run) == [2]

            third.cut_link()
            gate.run_to(14, 1, driver)
            third.restore_link()  # Ray never takes back a node that it has given up on.
            spoil(copy)
        else:
            third.power_off()
            gate.run_to(14, 1, driver)

        third.power_off()
        third.power_on()
        cluster.join(third)
        wait_until(lambda: layouts(run) == [2, 1, 2], driver)
        gate.run_to(20, 2, driver)

        second.power_off()
        gate.open_to(1000)
        assert driver.wait() == 0
    assert layouts(run) == [2, 1, 2, 1]
    assert (run.steps, run.model_bytes) == (alone.steps, alone.model_bytes)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("opencensus"), reason="needs ray[default]")
def test_a_job_that_is_submitted_from_another_host_trains(options, alone):
    with Hosts(3) as hosts:
        head, node, laptop = hosts
        words = flags(with_own_copies(options, [laptop]) | {"address": "auto", "workers": 2})
        cluster = RayOnHosts(hosts, job_server=True)
        cluster.join(node)
        cluster.join(head)
        submit = RAY, "job", "submit", "--address", cluster.jobs_url, "--working-dir", "."
        job = laptop.start(*submit, "--", *PROGRAM, "train", *words)
        assert job.wait() == 0
    run = Run(options["output_dir"])
    assert (run.record["layouts"][0]["launcher"], layouts(run)) == ("ray", [2])
    assert run.model_bytes == alone.model_bytes


@pytest.mark.full
def test_nodes_predict_and_evaluate_with_the_drivers_model(options, alone):
    with Hosts(3) as hosts:
        head, *nodes = hosts
        shutil.copytree(alone.model, head.folder / "trained")
        cluster = RayOnHosts(hosts)
        for node in nodes:
            cluster.join(node)
        data = options["train_data"]
        words = "trained", "--data", data, "--address", cluster.address, "--workers", 2
        assert head.start(*PROGRAM, "predict", *words, "--output", "out.jsonl").wait() == 0
        predicted = [*map(json.loads, (head.folder / "out.jsonl").read_text().splitlines())]
        evaluation = head.start(*PROGRAM, "evaluate", *words, "--json", "--quiet")
        assert evaluation.wait() == 0
        scores = json.loads(evaluation.output)
    assert scores == pytest.approx(isotrain.evaluate(alone.model, data=data), abs=1e-5)
    rows = [*map(json.loads, data.read_text().splitlines())]
    expected = isotrain.predict(alone.model, data=rows)
    assert predicted == [pytest.approx(row, abs=1e-5) for row in expected]


@pytest.mark.full
def test_a_node_with_another_version_of_a_library_is_named(options):
    with Hosts(3) as hosts:
        head, second, third = hosts
        package = hosts.root / "other" / "tokenizers-0.23.99.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Name: tokenizers\nVersion: 0.23.99\n")
        cluster = RayOnHosts(hosts)
        cluster.join(second)
        path = os.pathsep.join([third.environment()["PYTHONPATH"], str(package.parent)])
        cluster.join(third, PYTHONPATH=path)
        words = flags(options | {"address": "auto", "workers": 2})
        driver = head.start(*PROGRAM, "train", *words)
        assert driver.wait() == 2
        assert "tokenizers: " in driver.output
        assert f"0.23.99 on {third.name} (worker" in driver.output
    assert Run(options["output_dir"]).steps == []
