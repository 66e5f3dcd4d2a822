import json
import subprocess
import sys

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.network import NetworkGuard, loopback_torchrun

pytestmark = pytest.mark.slow


def run(smoke_test, workers, launcher="local"):
    flags = "--workers", workers, "--launcher", launcher, "--output-dir", "run"
    return smoke_test("accelerate_classifier", *flags)


@pytest.mark.parametrize(
    ("workers", "launcher"), [(2, "local"), pytest.param(4, "ray", marks=pytest.mark.full)]
)
def test_each_epoch_reports_what_one_worker_does_with_a_plain_checkpoint(
    smoke_test, workers, launcher
):
    alone = smoke_test("accelerate_classifier", "--workers", 1, "--launcher", "local")
    result = run(smoke_test, workers, launcher)
    assert [report["epoch"] for report in result.history] == [0, 1, 2]
    assert result.metrics.keys() == {"epoch", "train_loss", "eval_accuracy"}
    assert result.history == [pytest.approx(report, abs=1e-4) for report in alone.history]

    model, loading = AutoModelForSequenceClassification.from_pretrained(
        result.checkpoint, output_loading_info=True
    )
    assert not any(loading.values())
    batch = AutoTokenizer.from_pretrained(result.checkpoint)("w1 w2", return_tensors="pt")
    assert batch["input_ids"].tolist() == [[4, 5]]
    assert model(**batch).logits.shape == (1, 5)

    again = run(smoke_test, 1)
    assert (again.history, again.checkpoint) == (result.history, result.checkpoint)


@pytest.mark.full
def test_the_script_gives_the_same_under_torchrun_and_stays_on_loopback(smoke_test, tmp_path):
    alone = smoke_test("accelerate_classifier", "--workers", 1, "--launcher", "local")
    (command, variables), guard = loopback_torchrun(2, tmp_path), NetworkGuard(tmp_path)
    script = sys.modules["accelerate_classifier"].__file__
    command += [script, "--smoke-test", "--output-dir", "run"]
    subprocess.run(command, env=guard.environment() | variables, check=True)
    lines = (tmp_path / "run" / "history.jsonl").read_text().splitlines()
    assert [*map(json.loads, lines)] == [pytest.approx(row, abs=1e-4) for row in alone.history]
    assert guard.attempts_besides_torchruns() == []
