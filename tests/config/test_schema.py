import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from isotrain import InputError
from isotrain.config.commands import TrainOptions
from isotrain.config.loading import load_options
from isotrain.config.schema import config_schema

ROOT = Path(__file__).parents[2]
SHIPPED = json.loads((files("isotrain.config") / "isotrain.schema.json").read_text())
is_valid = Draft7Validator(SHIPPED).is_valid


def test_the_shipped_schema_is_current():
    Draft7Validator.check_schema(SHIPPED)
    command = "python -m isotrain.config.schema > src/isotrain/config/isotrain.schema.json"
    assert config_schema() == SHIPPED, f"Run: {command}"


def test_it_accepts_the_configs_of_the_docs_and_the_examples():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    texts = [
        its for page in pages for its in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())
    ]
    texts += [file.read_text() for file in ROOT.glob("examples/**/*.yaml")]
    configs = [its for its in map(yaml.safe_load, texts) if "model" in its or "try" in its]
    assert len(configs) >= 2
    assert [config for config in configs if not is_valid(config)] == []


GOOD = [
    *("learning_rate: 2e-5", "learning-rate: 0.1", "min_learning-rate: 0", "epochs: 3.0"),
    *("workers: '2:8'", "workers: 2:8", "workers: 4", "epochs:", "exact: yes", "compile: 'true'"),
    *("label_column: no", "revision: 123", "sheet: 2", "decimal: ','", "quoting: none"),
    *("max_tokens: 2B", "max_tokens: 2e9", "adam_betas: 0.9,0.95", "adam_betas: [0.9, 9e-1]"),
    *("freeze: a,b", "freeze: [a, b]", "eval_data: {a: b.txt}", "runtime_env: {pip: [peft]}"),
    *("report_to: none", "report_to: [wandb, mlflow]", "report_to: wandb, mlflow"),
]
BAD = [
    *("lerning_rate: 1", "lr: 1", "learning_rate: fast", "learning-rate: fast", "epochs: 0"),
    *("epochs: 1.5", "workers: many", "strategy: zero4", "exact: maybe", "max_tokens: 2X"),
    *("report_to: wandbb", "report_to: [comet]", "eval_fraction: 1.5", "adam_betas: [0.9]"),
]


@pytest.mark.parametrize("line", GOOD + BAD)
def test_it_accepts_what_isotrain_does_and_refuses_typos(tmp_path, line):
    (file := tmp_path / "c.yaml").write_text(f"model: m\ntrain_data: d\nlauncher: ray\n{line}")
    try:
        accepted = bool(load_options(TrainOptions, file, {}))
    except InputError:
        accepted = False
    assert is_valid(yaml.safe_load(file.read_text())) == accepted == (line in GOOD)
