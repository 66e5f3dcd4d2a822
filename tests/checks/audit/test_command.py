"""The command, with workers that are new processes, as users get them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from isotrain.cli.main import program
from tests.support.network import NetworkGuard

SCRIPTS = Path(__file__).parent / "scripts"


def isotrain_audit(folder, *arguments):
    guard = NetworkGuard(folder)
    finished = subprocess.run(
        [sys.executable, "-m", "isotrain", "audit", *map(str, arguments)],
        cwd=folder,
        env=guard.environment(),
        capture_output=True,
        text=True,
    )
    assert guard.attempts() == []
    return finished


@pytest.mark.slow
def test_a_fault_exits_with_1_and_only_json_is_on_stdout(tmp_path):
    finished = isotrain_audit(tmp_path, "--json", SCRIPTS / "gradient_factor.py", "--workers", 9)
    assert finished.returncode == 1, finished.stderr
    report = json.loads(finished.stdout)
    assert (report["workers"], report["faults"]) == (2, ["gradient-factor"])
    (fault,) = (check for check in report["checks"] if check["fix"])
    assert (fault["check"], fault["verdict"]) == ("gradient", "fault")
    assert "2.000 times" in fault["evidence"]
    assert "on 2 workers" in finished.stderr


@pytest.mark.full
def test_a_clean_lightning_script_exits_with_0(tmp_path):
    finished = isotrain_audit(tmp_path, SCRIPTS / "lightning_module.py", "--corrected")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.endswith("No faults, 10 passed, 0 not checked.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no script at missing.py"),
        (["--workers", "1", __file__], "Give 2 or more"),
        (["--timeout", "0", __file__], "above 0"),
        (["--workers", "3", __file__, "--batch={32/workers}"], "multiple of 3"),
    ],
)
def test_bad_input_exits_with_2(arguments, message):
    result = CliRunner().invoke(program, ["audit", *arguments])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
