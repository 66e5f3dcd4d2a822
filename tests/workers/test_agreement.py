import pytest

from isotrain.config.layout import Placement
from isotrain.errors import InputError
from isotrain.models.needed_files import needed_files
from isotrain.workers.agreement import differences
from isotrain.workers.launchers import open_launcher


def test_hosts_are_grouped_by_what_they_hold():
    usual, odd = {"torch": "2.13", "data": "x"}, {"torch": "2.11", "data": "x", "extra": "1"}
    views = [("a", odd), ("a", odd), ("b", usual), ("b", usual), ("c", usual)]
    assert differences(views) == [
        "torch: 2.11 on a (worker 0); 2.13 on b (worker 2), c (worker 4)",
        "extra: 1 on a (worker 0); absent on b (worker 2), c (worker 4)",
    ]
    assert differences(views[2:]) == []


def test_the_odd_host_of_a_large_cluster_is_named_in_a_short_line():
    [line] = differences([(f"n{n}", {"data": "new" if n == 700 else "old"}) for n in range(1000)])
    assert line.endswith("and 991 more; new on n700 (worker 700)")
    assert len(line) < 200


def test_a_model_that_is_replaced_during_a_run_is_not_loaded_again(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"first")
    with open_launcher(Placement(device="cpu")) as launcher:
        shared = launcher.share(tmp_path, needed_files)
        (tmp_path / "notes.md").write_text("No worker reads this.")
        assert shared.local_path() == tmp_path
        (tmp_path / "model.safetensors").write_bytes(b"second")
        with pytest.raises(InputError, match="changed during the run"):
            shared.local_path()
