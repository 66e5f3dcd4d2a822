"""Every command of docs/tutorial.md, in a real shell."""

import ast
import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import isotrain
from tests.support.pages import ROOT, blocks
from tests.support.runs import Run

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_stand_in(folder):
    """A tiny model in a folder with the hub's name for it, so that the commands stay unchanged."""
    text = " ".join(path.read_text() for path in (ROOT / "examples/data").glob("*.csv")).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*re.findall(r"\w+", text)})]
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(folder)
    size = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, initializer_range=0.2, **size
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("tiny", marks=pytest.mark.slow),
        pytest.param("real", marks=pytest.mark.full),  # It is downloaded.
    ],
)
def test_the_tutorial_goes_from_a_file_to_a_served_model(model, tmp_path):
    data, runs = tmp_path / "examples/data", tmp_path / "runs"
    shutil.copytree(ROOT / "examples/data", data)
    if model == "tiny":
        save_stand_in(tmp_path / MODEL)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "ISOTRAIN_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": str(int(model == "tiny")),
        "OMP_NUM_THREADS": "1",
    }

    def run(block):
        command = ["bash", "-euo", "pipefail", "-c", block]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{block}\n{done.stdout}\n{done.stderr}"
        return done

    _, status, _, sweep, _, before, second, served, _ = map(run, blocks("docs/tutorial.md", "sh"))

    assert re.search(r"State: +finished", status.stdout)

    first, errors = Run(runs / "first"), rows_of(runs / "errors.csv")
    assert len(errors) == round(30 * (1 - first.column("eval_accuracy")[-1])) > 0
    assert all(row["prediction"] != row["label"] for row in errors)
    losses = [float(row["loss"]) for row in errors]
    assert losses == sorted(losses, reverse=True)
    assert errors[0]["place"] in (first.folder / "report.html").read_text()

    trials = [Run(path.parent) for path in runs.glob("sweep/*/run.json")]
    best = min(trials, key=lambda trial: trial.column("eval_loss")[-1])
    assert len(trials) == 4
    assert sweep.stdout.rstrip().endswith(str(best.folder))

    routed = rows_of(runs / "routed.csv")
    expected = transformers.pipeline("text-classification", str(best.model), top_k=2)
    for row, answers in zip(routed, expected([row["text"] for row in routed]), strict=True):
        assert json.loads(row["top_labels"]) == [answer["label"] for answer in answers]
        scores = [answer["score"] for answer in answers]
        assert json.loads(row["top_scores"]) == pytest.approx(scores, abs=1e-5)
    assert len(routed) == 5

    assert "keeps its weights for 5 labels. Added: 'feature'" in second.stderr
    answers = ast.literal_eval(served.stdout)
    ours = isotrain.predict(runs / "second", ["I was charged twice", "Please add a dark theme"])
    assert [answer["label"] for answer in answers] == [row["prediction"] for row in ours]
    assert [a["score"] for a in answers] == pytest.approx([r["score"] for r in ours], abs=1e-5)

    card = (runs / "second/model/README.md").read_text()
    assert "feature" in card
    assert str(tmp_path) not in card
    assert not any((tmp_path / "cache").glob("tokens/*"))

    accuracies = [float(re.search(r"accuracy (\d\.\d+)", d.stdout)[1]) for d in (before, second)]
    assert accuracies[0] <= 30 / 36 + 1e-4
    if model == "real":
        assert accuracies[1] > 30 / 36
        assert [answer["label"] for answer in answers] == ["billing", "feature"]
