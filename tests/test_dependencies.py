import ast
import csv
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.tiny import make_rows

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# `compression` joins the standard library in Python 3.14.
NOT_LIBRARIES = {*sys.stdlib_module_names, "compression", "isotrain"}
# These run as programs, or are imported by fsspec, mlflow or transformers on isotrain's behalf.
USED_INDIRECTLY = {"alembic", "bitsandbytes", "ninja", "s3fs", "sqlalchemy"}


def normalised(requirement):
    return re.sub(r"[._]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_libraries():
    """Each top-level module that the source imports, with one file that imports it."""
    found = {}
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0]: path for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found[node.module.partition(".")[0]] = path
    return {module: path for module, path in found.items() if module not in NOT_LIBRARIES}


def test_the_libraries_that_are_imported_are_those_that_are_declared():
    extras = [group for name, group in PROJECT["optional-dependencies"].items() if name != "dev"]
    declared = {normalised(each) for group in [PROJECT["dependencies"], *extras] for each in group}
    providers = importlib.metadata.packages_distributions()
    used = set()
    for module, path in imported_libraries().items():
        packages = {normalised(name) for name in providers.get(module, [module])}
        assert packages & declared, f"{path} imports {module}, which pyproject.toml lacks"
        used |= packages
    assert declared - used <= USED_INDIRECTLY


# Python treats a module whose entry is None as not installed.
WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["ray", "datasets", "openpyxl"]))
"""
TRAINS_AND_PREDICTS = """
import json, sys
import isotrain

options = json.loads(sys.argv[1])
isotrain.train(**options)
rows = isotrain.predict(options["output_dir"], options["train_data"])
unused = {"deepspeed", "lightning", "pandas", "peft", "sklearn"} & sys.modules.keys()
import isotrain.integrations.accelerate, isotrain.integrations.transformers
print(json.dumps([len(rows), sorted(unused), sys.modules["ray"]]))
"""


@pytest.mark.slow
def test_a_local_run_on_a_csv_needs_no_ray_datasets_or_openpyxl(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LIBRARIES)
    rows = make_rows("classification", 20)
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    options = tiny.recipe("classification") | {"max_steps": 2, "workers": 2}
    options |= {"train_data": tmp_path / "rows.csv", "output_dir": tmp_path / "run"}
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", TRAINS_AND_PREDICTS, json.dumps(options, default=str)],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [20, [], None]
