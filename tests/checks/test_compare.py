import json
import shutil

import pytest
from safetensors.torch import save_file

from isotrain.engine.bounds import BOUNDS
from tests.support.runs import Run, invoke, rewind
from tests.support.tiny import make_rows, write_rows


def compared(first, second):
    done = invoke("compare", first.folder, second.folder, "--json")
    found = json.loads(done.stdout)
    assert done.exit_code == (found["verdict"] == "different")
    return found


def parting(first, second):
    found = compared(first, second)["first_difference"]
    return found["step"], found["cause"], found["detail"]


@pytest.fixture
def base(train):
    return train("causal-lm", 0.3, max_steps=8, save_steps=4)


@pytest.fixture
def copy(base, tmp_path):
    return Run(shutil.copytree(base.folder, tmp_path / "copy"))


def test_the_same_run_twice_is_identical(train, base):
    again = train("causal-lm", 0.3, max_steps=8)
    assert compared(base, again)["verdict"] == "identical"
    assert (
        "SHA-256 of model.safetensors in both"
        in invoke("compare", base.folder, again.folder).stdout
    )


@pytest.mark.parametrize("changes", [{}, {"optimizer": "adamw", "learning_rate": 1e-3}])
def test_another_layout_is_equal_within_rounding(train, changes):
    options = {"dropout": 0.3, "max_steps": 20} | changes
    runs = train("classification", **options), train("classification", workers=3, **options)
    found = compared(*runs)
    assert found["verdict"] == "equal within rounding", found["first_difference"]
    assert 0 < found["weights"] < 1e-4


def test_a_setting_is_named_with_the_first_step_that_it_changes(train, base):
    step, cause, detail = parting(base, train("causal-lm", 0.3, max_steps=8, weight_decay=1))
    assert (step, cause) == (2, "setting")
    assert "--weight-decay is 0.0 in A and 1.0 in B" in detail


def test_a_changed_row_is_found_at_its_step(train, tmp_path):
    rows = make_rows("sft", 37)
    rows[5]["completion"] += " w3 w4"
    runs = (
        train("sft", epochs=1),
        train("sft", epochs=1, train_data=write_rows(tmp_path / "r.jsonl", rows)),
    )
    pairs = zip(*(run.column("tokens") for run in runs), strict=True)
    expected = next(step for step, (one, other) in enumerate(pairs, 1) if one != other)
    assert parting(*runs)[:2] == (expected, "data")


def test_a_longer_run_is_different(train):
    short, long = (train("sft", max_steps=n, lr_scheduler="constant") for n in (3, 5))
    assert parting(short, long)[:2] == (4, "setting")


@pytest.mark.parametrize(("name", "cause"), [("loss", "loss"), ("grad_norm", "gradient")])
def test_a_figure_that_is_off_is_found(base, copy, name, cause):
    lines = copy.lines
    lines[4][name] *= 1.01
    write_rows(copy.folder / "metrics.jsonl", lines)
    assert parting(base, copy)[:2] == (5, cause)
    assert f"Different from step 5 ({cause})" in invoke("compare", base.folder, copy.folder).stdout


@pytest.mark.parametrize("change", [1e-4, float("nan")])
def test_one_weight_that_is_off_is_found(base, copy, change):
    weights = {name: weight.clone() for name, weight in copy.weights.items()}
    weights["transformer.ln_f.bias"][3] += change
    save_file(weights, copy.model / "model.safetensors")
    step, cause, detail = parting(base, copy)
    assert (step, cause) == (8, "weights")
    assert "transformer.ln_f.bias" in detail


def test_an_unfinished_run_is_compared_at_a_checkpoint_and_never_called_identical(base, copy):
    found = compared(base, rewind(copy, 4))
    assert (found["verdict"], found["weights"]) == ("equal within rounding", 0)
    assert "those of step 4" in found["notes"][0]
    assert found["notes"][1] == "B has not finished: it died."
    found = compared(base, rewind(copy, 0))
    assert found["weights"] is None
    assert "not compared" in found["notes"][0]


def test_what_is_not_a_whole_run_is_refused(base, copy, tmp_path):
    def error(other):
        done = invoke("compare", base.folder, other)
        assert done.exit_code == 2
        return done.stderr

    assert "has no run.json" in error(tmp_path / "nowhere")
    (copy.model / "model.safetensors").write_bytes(b"cut short")
    assert "model.safetensors is damaged" in error(copy.folder)
    write_rows(copy.folder / "metrics.jsonl", copy.lines[1:])
    assert "steps missing" in error(copy.folder)


def test_a_model_from_another_step_is_different(base, copy):
    (copy.folder / "run.json").write_text(json.dumps(copy.record | {"exported_step": 4}))
    assert parting(base, copy) == (5, "weights", "A's model is from step 8 and B's from step 4")


def test_the_bounds_stop_growing():
    for bounds in BOUNDS.values():
        assert bounds.at(10**6).loss < 0.05
        assert bounds.at(10**6).grad_norm <= 0.2
