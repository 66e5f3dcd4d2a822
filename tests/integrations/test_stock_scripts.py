"""A stock Trainer script with a changed import, run as a program and without `launch`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.network import NetworkGuard, loopback_torchrun

pytestmark = pytest.mark.slow

SCRIPT = """\
import json, pathlib, sys
from isotrain.integrations.transformers import (
    BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
)

output, resume = sys.argv[1], (sys.argv[2:] or [None])[0]
args = TrainingArguments(output, 2, 1, save_steps=2, optim="sgd", learning_rate=0.1)
config = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
rows = [{"input_ids": [row, 1, 2], "label": row % 2} for row in range(15)]
trainer = Trainer(BertForSequenceClassification(config), args, None, rows)
trainer.train(resume_from_checkpoint=resume)
trainer.save_model(f"{output}/final")
predicted = trainer.predict(rows)
if trainer.is_world_process_zero():
    pathlib.Path(f"{output}.json").write_text(json.dumps(predicted.label_ids.tolist()))
"""


def test_a_run_under_torchrun_resumes_in_one_process_to_the_same_model(tmp_path):
    guard = NetworkGuard(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(command, variables, *arguments):
        done = subprocess.run(
            [*command, "script.py", *arguments],
            env=guard.environment(os.environ | variables),
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert guard.attempts_besides_torchruns() == []
        assert "Reported:" not in done.stderr
        labels = json.loads((tmp_path / f"{arguments[0]}.json").read_text())
        assert labels == [row % 2 for row in range(15)]
        return done.stdout, load_file(tmp_path / arguments[0] / "final/model.safetensors")

    printed, together = run(*loopback_torchrun(2, tmp_path), "two")
    assert printed.count("The global batch size is 4 (") == 1
    assert printed.count("call transformers.set_seed before you build the model") == 1
    printed, resumed = run([sys.executable], {}, "one", "two/checkpoint-2")
    assert "Keeping the checkpoint's global batch size of 4" in printed
    assert "set_seed" not in printed
    torch.testing.assert_close(resumed, together, rtol=0, atol=1e-5)


EPILOGUE = """\
import time
import isotrain
from isotrain.workers import stalls

worker = isotrain.current_worker()
time.sleep(3)  # Both have sent a heartbeat.
if worker.rank == 0:
    time.sleep(10)  # The other has exited.
    stalls._SLOW_WORK_SECONDS = stalls._SHORTEST_SECONDS = 5
    time.sleep(10)
    print("uploaded")
"""


@pytest.mark.full
def test_the_first_worker_may_go_on_long_after_the_others_have_ended(tmp_path):
    (tmp_path / "script.py").write_text(EPILOGUE)
    command, variables = loopback_torchrun(2, tmp_path)
    environment = NetworkGuard(tmp_path).environment(os.environ | variables)
    done = subprocess.run(
        [*command, "script.py"], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "uploaded\n"), done.stderr
