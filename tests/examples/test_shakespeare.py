import math
import runpy
import sys

import numpy as np
from transformers import AutoTokenizer

from tests.examples.conftest import EXAMPLES
from tests.support.runs import Run, invoke

TEXT = "".join(f"SPEAKER {n % 7}:\nThis is line {n}, naïve as it is.\n\n" for n in range(100))


def test_the_recipe_trains_on_what_the_script_prepares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "play.txt").write_text(TEXT, "utf-8")
    monkeypatch.setattr(sys, "argv", ["prepare.py", "play.txt"])
    runpy.run_path(str(EXAMPLES / "shakespeare/prepare.py"), run_name="__main__")
    recipe = EXAMPLES / "shakespeare/recipe.yaml"
    done = invoke("train", recipe, "--max-steps", 5, "--warmup-steps", 1, "--threads-per-worker", 1)
    assert done.exit_code == 0, done.output

    run = Run("runs/shakespeare/run")
    train, held_out = (np.fromfile(run.folder.parent / n, "<u2") for n in ("train.bin", "val.bin"))
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert tokenizer(TEXT)["input_ids"] == [*train, *held_out]
    assert tokenizer.decode(held_out.tolist()) == TEXT[int(0.9 * len(TEXT)) :]
    assert run.column("tokens")[0] == 12 * 65
    assert run.column("eval_loss")[-1] < math.log(len(tokenizer)) - 0.3
