"""The speed benchmark runs, and its programs take turns. No test here depends on a speed."""

import re
import subprocess
import sys
import time
from itertools import groupby

import numpy as np
import psutil
import pytest
import torch
import transformers

from benchmarks.speed import random_models, running, works
from benchmarks.speed.corpora import GSM8K
from benchmarks.speed.running import FailedError, Measured, OutOfTimeError, Program, take_turns

RATIO = r"\d+\.\d\dx"
# It writes its name to a shared file. Its timed part goes on until the other program has twice
# written in between, or has ended.
WRITER = """
import itertools, json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
request = json.loads((folder / "request.json").read_text())
log, name = pathlib.Path(request["log"]), request["name"]
def write(text):
    with log.open("a") as file:
        file.write(text)
    time.sleep(0.01)
    return {"tokens": 1, "ended": time.time()}
log.with_suffix(f".{name}").write_text(str(os.getpid()))
assert name != "broken", "it went wrong"
steps = [write(name.upper()) for _ in range(20)][-1:]
(folder / "timed").touch()
while name == "endless" or len(list(itertools.groupby(log.read_text().lower()))) < 6:
    steps.append(write(name))
(folder / "timed").unlink()
(folder / "result.json").write_text(json.dumps([{"steps": steps}]))
"""


@pytest.fixture
def writers(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "TURN_SECONDS", 0.05)
    (script := tmp_path / "writer.py").write_text(WRITER)
    request = {"options": {"device": "cpu"}, "warm_up": 1, "steps_only": False}
    request["log"] = str(tmp_path / "log")
    return lambda *names: [Program(script, request | {"name": name}) for name in names]


def bench(request, *words):
    command = [sys.executable, "-m", "benchmarks.speed", *words]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(re.findall(r"^## ([\w-]+), from[^\n]*(.*?)(?=^## |\Z)", done.stdout, re.M | re.S))


def test_programs_warm_up_alone_then_take_turns_each_on_its_own_clock(writers, tmp_path):
    began = time.time()
    [first], [second] = take_turns(writers("a", "b"), deadline=np.inf)
    assert first.seconds + second.seconds <= time.time() - began
    log = (tmp_path / "log").read_text()
    assert "A" * 20 in log
    assert "B" * 20 in log
    assert [name for name, _ in groupby(log.lower())][:6] == list("ababab")
    for measured in (first, second):
        assert 0 < measured.ends[0] < measured.ends[-1] <= measured.seconds


def test_a_failure_is_shown_and_leaves_no_suspended_process(writers, tmp_path):
    with pytest.raises(FailedError, match="it went wrong"):
        take_turns(writers("endless", "broken"), deadline=np.inf)
    assert not psutil.pid_exists(int((tmp_path / "log.endless").read_text()))


def test_a_program_is_ended_at_the_deadline(writers):
    before = psutil.Process().children()
    with pytest.raises(OutOfTimeError):
        take_turns(writers("endless"), deadline=0)
    assert set(psutil.Process().children()) <= set(before)


def test_the_rate_skips_the_warm_up_and_the_whole_process_is_one_epoch():
    measured = Measured([900, 10, 20, 900], [50, 51, 53, 60], warm_up=1, seconds=65, peak_mib=0)
    assert (measured.rate, measured.epoch_seconds) == (93, 58)


def test_invented_rows_have_the_real_rows_lengths(tmp_path):
    work = works.tiny()["sft"]
    random_models.save_random_model(work, tmp_path, "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    answers = [row["completion"] for row in GSM8K.invent(1000, random_models.words_of(work))]
    encoded = tokenizer(answers)["input_ids"]
    assert not any(tokenizer.unk_token_id in ids for ids in encoded)
    lengths = np.percentile(list(map(len, encoded)), [10, 50, 90])
    assert lengths == pytest.approx([64, 113, 194], rel=0.1)


@pytest.mark.parametrize(
    ("model", "millions"),
    [(works.MINILM, 23), (works.BERT, 109), (works.GPT2, 124), (works.SMOLLM_1_7B, 1711)],
)
def test_random_models_have_the_published_sizes(model, millions):
    with torch.device("meta"):
        built = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(**model.config)
        )
    assert round(built.num_parameters() / 1e6) == millions


@pytest.mark.slow
def test_the_benchmark_runs_without_data(request):
    sections = bench(request)
    assert list(sections) == ["banking", "mixed", "sft", "blocks", "predict", "balance"]
    for name in ("banking", "mixed", "sft", "blocks"):
        assert "times 5 steps" in sections[name]
        assert re.search(r"\| isotrain \| [1-9][\d,]* \| \d+% \| [1-9]", sections[name])
        assert re.search(rf"Against the tuned Trainer: {RATIO} in steps", sections[name])
    assert re.search(rf"Against the sorted pipeline: {RATIO}", sections["predict"])
    assert re.search(r"\| 256 (\| \d+% ){6}\|", sections["balance"])


@pytest.mark.full
def test_dpo_is_compared_with_trl(request):
    pytest.importorskip("trl")
    table = bench(request, "dpo")["dpo"]
    assert len(re.findall(rf"\| TRL, [^|]+ \| [1-9][\d,]* \| {RATIO} \|", table)) == 3


@pytest.mark.full
@pytest.mark.parametrize(
    ("row", "result"),
    [
        ("compile", f"compiled Trainer: {RATIO}"),
        ("all-workers", f"Trainer on 2 workers: {RATIO}"),
        ("scaling", f"2 workers against one: {RATIO}"),
        ("start-up", r"step 1 on 2 workers: \d"),
        ("ray", f"against local workers: {RATIO}"),
        ("exact", f"WikiText, batch 4: {RATIO}"),
        ("saving", r"Blocking: -?\d"),
        ("noise", f"against itself: {RATIO}"),
    ],
)
def test_each_other_benchmark_runs(request, row, result):
    assert re.search(result, bench(request, row, "--rounds", "1")[row])
