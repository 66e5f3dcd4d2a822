"""Tokens seen and the share of the peak rate, from the log of a real run to its report."""

from itertools import accumulate
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import isotrain
from isotrain.engine.order import RowOrder
from tests.runs.test_report import HOSTILE, Page
from tests.support import reference
from tests.support.runs import Run, before_the_job, invoke, rewind
from tests.support.tiny import make_rows, write_rows
from tests.workloads.custom import cases


def value_after(label, run):
    texts = list(filter(None, Page(run.folder / "report.html").texts))
    return texts[texts.index(label) + 1] if label in texts else None


@pytest.mark.parametrize("older", [False, True])
def test_the_count_goes_on_after_a_resume(train, tmp_path, older):
    options = {"max_steps": 6, "save_steps": 3, "output_dir": tmp_path / "run"}
    run = rewind(train("sft", **options), 3)
    totals = list(accumulate(run.column("tokens")))
    assert run.column("tokens_seen") == totals
    if older:
        lines = [{k: v for k, v in line.items() if k != "tokens_seen"} for line in run.lines]
        write_rows(run.folder / "metrics.jsonl", lines)
        assert invoke("report", run.folder).exit_code == 0
        assert value_after("tokens seen", run) == f"{totals[-1]:,}"
    assert train("sft", **options).column("tokens_seen")[-3:] == totals[-3:]
    assert value_after("tokens seen", run) == f"{totals[-1]:,}"
    assert not run.column("mfu")
    assert value_after("share of peak rate", run) is None


@pytest.mark.parametrize("row_length", [None, len])
def test_a_users_rows_are_tokens_only_if_they_have_lengths(tmp_path, capsys, row_length):
    rows, options = cases.sequences(13), cases.RECIPE | {"row_length": row_length}
    code = {"model": cases.fixed_tagger, "loss": cases.tagging_loss, "collate": cases.pad}
    isotrain.train(train_data=rows, output_dir=tmp_path, **code, **options)
    unit, count = ("tokens", 2 * sum(map(len, rows))) if row_length else ("rows", 26)
    assert f"{unit}/s, 0:00 left, {count} {unit} seen" in capsys.readouterr().err
    assert value_after(f"{unit} seen", Run(tmp_path)) == str(count)
    assert f"{unit.title()} a second" in Page(tmp_path / "report.html").texts


@pytest.mark.parametrize(
    "layout",
    [
        {"workers": 1},
        {"workers": 2, "strategy": "fsdp"},
        {"workers": 2, "strategy": "zero3"},
        pytest.param({"workers": 2, "strategy": "fsdp", "exact": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_known_gpu_gives_the_share_of_its_peak_by_palms_formula(train, tiny, monkeypatch, layout):
    target, name = "isotrain.commands.train_worker.describe_device", "NVIDIA A100-SXM4-80GB"
    before_the_job(monkeypatch, lambda _: mock.patch(target, return_value=name))
    run = train("sft", max_steps=2, **layout)

    model, tokenizer = reference.load("sft", tiny.model("llama"))
    rows = reference.examples("sft", reference.read_rows(tiny.data("sft")), tokenizer, model.config)
    weights = sum(p.numel() for p in model.parameters() if p.ndim == 2)  # The head is tied.
    flops, peak = [], layout["workers"] * 19.5e12
    for line in run.lines:
        lengths = [len(rows[row]["input_ids"]) for row in RowOrder(37, 7, 0).rows_of(line["step"])]
        flops.append(sum(n * (6 * weights + 12 * 2 * 16 * n) for n in lengths))
        assert line["mfu"] * line["seconds"] * peak == pytest.approx(flops[-1])
    share = sum(flops) / sum(run.column("seconds")) / peak
    assert value_after("share of peak rate", run) == f"{share:.1%}"


def test_each_source_reaches_the_report_and_tensorboard_under_its_own_name(train, tiny, tmp_path):
    names = ["web_text", "<b>books"]
    files = [
        write_rows(tmp_path / f"{name}.jsonl", make_rows("causal-lm", 30, seed))
        for seed, name in enumerate(names)
    ]
    options = {"train_data": None, "mix": {str(files[0]): 3, str(files[1]): 1}, "max_steps": 3}
    held_out = {"my_eval_set": files[0], HOSTILE: files[1]}
    run = train("causal-lm", eval_data=held_out, report_to="tensorboard", **options)

    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for name in names:
        tokens = [counts[name] for counts in run.column("tokens_by_source")]
        assert [event.value for event in events.Scalars(f"tokens_by_source/{name}")] == tokens
        assert value_after(name, run) == str(sum(tokens))
    page = Page(run.folder / "report.html")
    assert {"script", "b"}.isdisjoint(page.tags)
    titles = [text for text in page.texts if text.startswith("Evaluation ")]
    assert titles[0] == "Evaluation loss"
    assert set(titles[1:3]) == {f"Evaluation {name} loss" for name in held_out}
    assert not any(title.endswith("tokens") for title in titles)


def test_a_branch_counts_on_from_its_parent_also_after_its_own_resume(train, tmp_path):
    options = {"lr_scheduler": "constant", "save_steps": 2, "max_steps": 6}
    whole = train("causal-lm", keep_checkpoints=3, **options)
    options |= {"branch_from": whole.checkpoint(2), "output_dir": tmp_path / "branch"}
    rewind(train("causal-lm", **options), 4)
    branch = train("causal-lm", **options)
    assert branch.steps == [3, 4, 5, 6]
    assert branch.column("tokens_seen") == list(accumulate(whole.column("tokens")))[2:]
    assert value_after("tokens seen", branch) == str(sum(whole.column("tokens")))
