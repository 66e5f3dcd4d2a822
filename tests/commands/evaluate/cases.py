"""A tiny run of each task, and the file of errors that `evaluate` writes for it."""

import json

import pytest

import isotrain
from tests.support import photographs
from tests.support.tiny import write_rows
from tests.workloads.text.tasks.test_dpo import pairs
from tests.workloads.text.tasks.test_multi_label import make_rows as label_sets

TASKS = [
    *("classification", "regression", "token-classification", "causal-lm", "sft", "seq2seq"),
    *("masked-lm", "embedding", "multi-label", "dpo", "image-classification"),
]


def train_task(train, task, folder, **changes):
    kind, options = task, {"max_steps": 2}
    if task == "multi-label":
        data = write_rows(folder / "sets.jsonl", label_sets(60))
        kind, options = "classification", options | {"train_data": data}
    if task == "dpo":
        rows = pairs(15) + [
            r | {"chosen": r["rejected"], "rejected": r["chosen"]} for r in pairs(15, 1)
        ]
        kind, options = "sft", options | {"train_data": write_rows(folder / "pairs.jsonl", rows)}
    if task == "image-classification":
        kind = "classification"
        options["model"] = photographs.write_model(folder / "vit")
        options["train_data"] = photographs.write_classes(folder / "photos", each=6)
        for number in range(1, 5):  # So that the model can't be right about all.
            photographs.photograph("red", 9 + number).save(folder / f"photos/green/{number}.png")
    return train(kind, **options | changes)


def read_rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def errors_of(run, folder, data=None, **options):
    """The metrics, and the rows of the file. Rows that are given are first written to a file."""
    if isinstance(data, list):
        data = write_rows(folder / "given.jsonl", data)
    metrics = isotrain.evaluate(run, data, errors=folder / "errors.jsonl", **options)
    return metrics, read_rows(folder / "errors.jsonl")


def line_of(error):
    return int(error["place"].rpartition(" ")[2])


def assert_logged(run, metrics, step=None):
    (*_, line) = (
        each for each in run.lines if "eval_loss" in each and step in (None, each["step"])
    )
    logged = {name[5:]: value for name, value in line.items() if name.startswith("eval_")}
    assert metrics.keys() == {"rows", *logged}
    assert {name: metrics[name] for name in logged} == pytest.approx(logged, rel=1e-4, abs=1e-5)
