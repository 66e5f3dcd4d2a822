import json
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest

from isotrain.cli.main import COMMANDS
from isotrain.config.commands import TrainOptions
from tests.support.runs import Run, before_the_job, flags, invoke


def test_train_from_yaml_and_flags_then_evaluate_and_predict(train, tiny, tmp_path):
    options = train.options("classification", epochs=3, eval_fraction=0.2, workers=2)
    config, run = tmp_path / "recipe.yaml", Run(options["output_dir"])
    config.write_text("".join(f"{name}: {value}\n" for name, value in options.items()))
    trained = invoke("train", config, "--seed", 4)
    assert (trained.exit_code, run.record["recipe"]["seed"]) == (0, 4)
    assert f"The model is in {run.model}. Next:\n  isotrain predict {run.folder}" in trained.stdout
    assert len(trained.output.splitlines()) <= 30
    assert "\x1b" not in trained.output
    assert trained.stderr.count("Evaluation at step") == 3
    assert "tokens/s" in trained.stderr
    assert "Nothing was trained" in invoke("train", config, "--seed", 4).stdout

    data = tiny.data("classification", 5)
    scored = json.loads(invoke("evaluate", run.folder, "--data", data, "--json").stdout)
    assert list(scored) == ["rows", "loss", "accuracy", "majority_accuracy", "macro_f1"]
    assert "(majority class 0.4000)" in invoke("evaluate", run.folder, "--data", data).stdout
    rows = list(map(json.loads, invoke("predict", run.folder, "--data", data).stdout.splitlines()))
    assert [list(row) for row in rows] == [["text", "label", "prediction", "score"]] * 5
    answer = invoke("predict", run.folder, "--text", rows[0]["text"])
    assert answer.stdout == rows[0]["prediction"] + "\n"
    assert invoke("export", run.folder, "--output", tmp_path / "copy").exit_code == 0
    assert (tmp_path / "copy" / "model.safetensors").read_bytes() == run.model_bytes


def test_a_config_is_read_only_once(train, tiny, tmp_path, monkeypatch):
    """A pipe is empty the second time, and a file may be gone when training ends."""
    options = train.options("classification", max_steps=1, eval_fraction=0.2)
    (config := tmp_path / "recipe.yaml").write_text("seed: 1\n")
    before_the_job(monkeypatch, lambda _: nullcontext(config.unlink()))
    assert invoke("train", config, *flags(options)).exit_code == 0

    def piped(command, *words):
        reader, writer = os.pipe()
        with os.fdopen(reader):
            os.write(writer, f"data: {tiny.data('classification', 5)}\n".encode())
            os.close(writer)
            return invoke(command, options["output_dir"], "--config", f"/dev/fd/{reader}", *words)

    assert json.loads(piped("evaluate", "--json").stdout)["rows"] == 5
    assert len(piped("predict").stdout.splitlines()) == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "--epoch", "3"], "--epochs"),
        (["train", "missing.yaml"], "Can't read the config file missing.yaml"),
        (["train", "--model", "m", "--train-data", "d", "--seed", "x"], "--seed can't be 'x'"),
        (["predict", "model"], "either --data or --text"),
        (["evaluate", "model"], "--data is required"),
        (["trian"], "No such command"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(words, message):
    result = invoke(*words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert result.stderr.count("Error") == 1


def test_a_failed_run_exits_with_1(train):
    result = invoke("train", *flags(train.options("regression", learning_rate=1e4, max_steps=30)))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Error: Training diverged" in result.stderr


def test_every_option_is_a_flag_and_every_command_has_help():
    shown = invoke("train", "--help").stdout
    assert all(f"--{name.replace('_', '-')} " in shown for name in TrainOptions.model_fields)
    assert all(invoke(name, "--help").exit_code == 0 for name in COMMANDS)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "isotrain", "train", "--help"]
    imported = {
        line.split()[-1]
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "click" in imported
    assert not imported & {"torch", "transformers", "numpy", "ray", "pyarrow"}
