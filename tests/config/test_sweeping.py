"""From --try to a grid of trials."""

import numpy as np
import pytest

from isotrain import InputError
from isotrain.config.commands import TrainOptions
from isotrain.config.sweeping import load_grid

SHARED = {"model": "m", "train_data": "rows.csv", "eval_fraction": 0.1, "output_dir": "out"}


def grid(tried, config=None, **options):
    return load_grid(TrainOptions, config, SHARED | options | {"try": tried}, lambda *_: {})


def names(*arguments, **options):
    return [trial.name for trial in grid(*arguments, **options).trials]


def test_every_combination_is_a_trial_in_a_folder_named_after_it():
    trials = grid(["learning-rate=1e-5, 3e-4", "epochs=2,3"]).trials
    assert [(t.options.learning_rate, t.options.epochs) for t in trials] == [
        (1e-5, 2),
        (1e-5, 3),
        (3e-4, 2),
        (3e-4, 3),
    ]
    assert trials[0].options.output_dir == "out/epochs=2,learning_rate=1e-05"
    assert trials[3].settings == {"learning_rate": 3e-4, "epochs": 3}


def test_flags_yaml_and_python_name_the_same_folders_in_any_order(tmp_path):
    config = tmp_path / "sweep.yaml"
    config.write_text("epochs: 9\ntry:\n  learning-rate: [1e-4, 0.1]\n  epochs: 2\n")
    expected = ["epochs=2,learning_rate=0.0001", "epochs=2,learning_rate=0.1"]
    assert names(["epochs=2", "--learning_rate=0.0001,1e-1"]) == expected
    assert names(None, config) == expected
    assert names({"learning_rate": np.array([1e-4, 0.1]), "epochs": range(2, 3)}) == expected


def test_brackets_hold_a_value_with_commas():
    trials = grid(["adam_betas=[0.9,0.95],[0.8,0.99]", "freeze=[a,b],c[0-9]"]).trials
    assert [(t.options.adam_betas, t.options.freeze) for t in trials[:2]] == [
        ((0.9, 0.95), ["a", "b"]),
        ((0.9, 0.95), ["c[0-9]"]),
    ]
    mixed = grid("mix=[a=1,b=1],[a=3,b=1]", train_data=None).trials
    assert [trial.options.mix for trial in mixed] == [{"a": 1, "b": 1}, {"a": 3, "b": 1}]


def test_none_leaves_an_option_out_unless_it_is_a_choice(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("lora_rank: 4\n")
    trials = grid(["lora_rank=none,8", "class_weights=none"], config).trials
    assert [trial.options.lora_rank for trial in trials] == [None, 8]
    assert trials[0].settings == {"lora_rank": None, "class_weights": "none"}


def test_folder_names_are_safe_distinct_and_hold_no_credential():
    models = ["a/bert", "b/bert", "Bert", "bert", "../..", "x" * 300, "s3://me:hunter2pass@b/m"]
    trials = grid({"model": models}, model=None).trials
    found = [trial.name for trial in trials]
    assert len({name.lower() for name in found}) == len(models)
    assert all(len(name) < 60 and "/" not in name and name[-1] != "." for name in found)
    assert "hunter2pass" not in repr([(trial.name, trial.settings) for trial in trials])
    assert trials[-1].options.model == models[-1]


def test_poor_trials_are_stopped_by_default_only_on_ray():
    assert not grid("seed=1,2").stops_poor_trials
    assert grid("seed=1,2", stop_poor_trials=True).stops_poor_trials
    assert grid("seed=1,2", launcher="ray").stops_poor_trials
    assert not grid("seed=1,2", address="auto", stop_poor_trials=False).stops_poor_trials


@pytest.mark.parametrize(
    ("tried", "options", "message"),
    [
        (None, {}, "needs settings to try"),
        ("epochs", {}, "NAME=A,B,C"),
        ("epochs=1,", {}, "empty value"),
        ("freeze=[a,b", {}, "unmatched bracket"),
        ({"epochs": []}, {}, "no values for epochs"),
        ("lr=1,2", {}, "Use learning_rate"),
        ("epoch=1,2", {}, "epochs"),
        ("epochs=1,zero", {}, "(?s)trial with epochs=zero.*--epochs can't be 'zero'"),
        ("learning_rate=1e-4,0.0001", {}, "learning_rate=0.0001 twice"),
        (["epochs=1", "epochs=2"], {}, "names epochs twice"),
        ("epochs=1,2", {"epochs": 3}, "--epochs is given, and --try also varies it"),
        ("adam_betas=0.9,0.95", {}, "each pair in brackets"),
        ("workers=1,2", {}, "only the settings of the recipe"),
        ("trust_remote_code=true", {}, "only the settings of the recipe"),
        ("best_metric=loss,accuracy", {}, "ranked by one metric"),
        ("lora_rank=none,4", {"lora_alpha": 8}, "(?s)lora_rank=none.*no effect without LoRA"),
        ({"seed": range(1000), "epochs": range(1, 1001)}, {}, "1000 x 1000 = 1,000,000 trials"),
        ({"train_data": [["a", "b"]]}, {"train_data": None}, "one file, folder, glob or URL"),
        ("epochs=1,2", {"output_dir": None}, "--output-dir is required"),
    ],
)
def test_a_mistake_is_explained(tried, options, message):
    with pytest.raises(InputError, match=message):
        grid(tried, **options)
