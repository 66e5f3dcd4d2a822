"""OMP_NUM_THREADS is honoured, unless a launcher set it by itself."""

import os
import subprocess
import sys

import pytest

import isotrain
from isotrain.config.commands import TrainOptions
from isotrain.config.layout import Placement
from isotrain.workers import machine
from isotrain.workers.threads import requested_threads
from tests.support.network import loopback_torchrun

VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")


@pytest.fixture(autouse=True)
def sixteen_cores_and_no_variables(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "options", "threads"),
    [
        ({}, {}, 8),
        ({"OMP": "1"}, {}, 1),
        ({"OMP": "12"}, {}, 12),
        ({"OMP": " 4,2"}, {}, 4),
        ({"MKL": "3"}, {}, 3),
        ({"OMP": "2", "MKL": "6"}, {}, 2),
        ({"OMP": "0", "MKL": "many"}, {}, 8),
        ({"OMP": ""}, {}, 8),
        ({"OMP": "1", "MKL": "1"}, {"threads_per_worker": 5}, 5),
        ({"OMP": "4"}, {"exact": True}, 1),
    ],
)
def test_the_option_beats_the_variables_which_beat_the_share(
    monkeypatch, variables, options, threads
):
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_NUM_THREADS", value)
    assert machine.threads_for(TrainOptions(model="m", train_data="d", **options), 2) == threads


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_trains_on_the_threads_that_the_variable_gives(train, monkeypatch, workers):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run = train("classification", max_steps=1, workers=workers, threads_per_worker=None)
    assert run.record["layouts"][0]["threads_per_worker"] == 1


def test_the_tokenizer_gets_the_threads_of_all_local_workers(monkeypatch):
    def pool_size(**placement):
        with machine.tokenizer_threads(Placement(**placement)):
            return os.environ.get("RAYON_NUM_THREADS")

    assert pool_size() is None
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert (pool_size(), pool_size(workers=3), pool_size(workers=99)) == ("2", "6", "16")
    assert pool_size(threads_per_worker=5) == "5"
    assert "RAYON_NUM_THREADS" not in os.environ
    monkeypatch.setenv("RAYON_NUM_THREADS", "7")
    assert pool_size() == "7"


@pytest.mark.slow
@pytest.mark.parametrize(("own", "requested"), [({}, "None"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_torchruns_own_1_is_told_from_the_users(tmp_path, own, requested):
    command, variables = loopback_torchrun(2, tmp_path)
    code = (
        "import os; from isotrain.workers.threads import requested_threads as asked; "
        "open(os.environ['RANK'], 'w').write(f'{os.environ[\"OMP_NUM_THREADS\"]} {asked()}')"
    )
    wrapper = ["--no-python", "sh", "-c", '"$0" -c "$1"; true', sys.executable, code]
    subprocess.run([*command, *wrapper], env=os.environ | variables | own, cwd=tmp_path, check=True)
    assert [(tmp_path / rank).read_text() for rank in "01"] == [f"1 {requested}"] * 2


@pytest.mark.full
def test_rays_own_1_is_told_from_the_users():
    import ray

    def look():
        return os.environ["OMP_NUM_THREADS"], requested_threads()

    with isotrain.connect_ray():
        task = ray.remote(look)
        own = task.options(runtime_env={"env_vars": {"OMP_NUM_THREADS": "1"}})
        assert ray.get([task.remote(), own.remote()]) == [("1", None), ("1", 1)]
