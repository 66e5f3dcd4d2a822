"""A sweep's folder as a model."""

import json
from pathlib import Path

import pytest

import isotrain
from isotrain import InputError
from tests.support.runs import Run


def test_a_sweeps_folder_stands_for_its_best_run_wherever_it_is_moved(sweep, tmp_path):
    result = sweep([0.0, 0.05])
    moved = (tmp_path / "sweep").rename(tmp_path / "moved")
    best = Run(moved / Path(result.best).name)
    assert result.trials[0].score < result.trials[1].score

    assert isotrain.evaluate(moved)["loss"] == pytest.approx(result.trials[0].score, abs=1e-5)
    assert isotrain.predict(moved, ["w1 w2"]) == isotrain.predict(best, ["w1 w2"])
    isotrain.export(moved, tmp_path / "copy/model")
    assert Run(tmp_path / "copy").model_bytes == best.model_bytes

    record = json.loads((moved / "sweep.json").read_text())
    (moved / "sweep.json").write_text(json.dumps(record | {"result": None}))
    with pytest.raises(InputError, match="has not finished, so it has no best run"):
        isotrain.predict(moved, ["w1 w2"])
