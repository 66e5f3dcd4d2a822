import json
import os
import subprocess
from pathlib import Path

import pytest

from isotrain.config.layout import Placement
from isotrain.errors import InputError
from isotrain.workers.launchers import open_launcher
from tests.support.network import loopback_torchrun


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    command, environment = loopback_torchrun(2, folder)
    subprocess.run(
        [*command, "-m", "tests.workers.torchrun_script"],
        env=os.environ | environment | {"PYTHONPATH": str(Path(__file__).parents[2])},
        cwd=folder,
        check=True,
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_rank_0_leads_and_every_process_gets_its_results(seen):
    assert [process["leads"] for process in seen] == [True, False]
    for process in seen:
        assert process["run"] == {"sum": 3, "threads": 2, "environment": ["0", "2", "0", "2", "1"]}
        assert process["leader"] == "0"
    assert seen[0]["events"] == 3


@pytest.mark.slow
def test_a_map_is_shared_out_and_yields_on_the_leader_only(seen):
    assert seen[0]["map"] == [[item * item for item in range(11)], 2]
    assert seen[1]["map"] == [[], 0]
    assert [process["after an unfinished map"] for process in seen] == ["in step"] * 2


@pytest.mark.slow
def test_every_process_gets_the_same_error(seen):
    for process in seen:
        assert process["leader raises"] == "KeyError: 'absent'"
        assert process["all raise"] == "InputError: no such column"
        assert process["map raises"] == "InputError: line 9 is bad"
        assert process["items raise"] == "InputError: unreadable"
        assert process["one raises"].startswith("WorkerError: Worker 1 failed")
        assert process["one raises"].endswith("ValueError: row 7 is bad")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"workers": 3}, "--workers is 3, but torchrun started 2"), ({"launcher": "ray"}, "Ray")],
)
def test_options_that_contradict_torchrun_are_refused(monkeypatch, options, message):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        open_launcher(Placement(**options))
